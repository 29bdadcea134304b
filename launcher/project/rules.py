"""Which of a project's files are code, and which files a shell script writes. These are pure functions of names."""

import glob
import posixpath
import re
from collections.abc import Collection
from enum import Enum, auto

DATASET_FOLDERS = ("data", "dataset", "datasets")
"""At the top of a project, these are shared by all runs."""
FETCHED_MARK = ".launch-outputs"
MAX_SOURCE_BYTES = 16 * 2**20
MAX_CONFIG_BYTES = 2**20
SOURCE_SUFFIXES = (
    *(".py", ".pyi", ".pyx", ".pxd", ".sh", ".bash", ".sbatch", ".slurm", ".mk", ".cmake"),
    *(".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".rs", ".go", ".java", ".jl", ".lua", ".pl", ".R", ".r"),
)
LINE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".log", ".txt", ".out", ".md")
"""Of the files that scripts append to."""

_YAML = (".yaml", ".yml")
_CONFIG_SUFFIXES = (*_YAML, ".toml", ".ini", ".cfg", ".conf", ".config", ".gin", ".jsonnet", ".args", ".Dockerfile")
_CONFIG_FOLDER = re.compile(r"(?i)conf|cfgs?$|requirements$")
_RESULTS_FOLDER = re.compile(
    r"(?i)(data(sets?)?|results?|out(puts?)?|logs?|runs|checkpoints?|ckpts?|saved?(_models)?|weights)"
)
_FOLDER_WITHOUT_CODE = re.compile(
    r"(?i)(\..*|__pycache__|node_modules|site-packages|.*\.egg-info|docs?|raw|processed"
    r"|wandb|mlruns|lightning_logs|multirun|ray_results)"
)
_MARKS_OF_GENERATED = ("pyvenv.cfg", "conda-meta", FETCHED_MARK)
_SETTINGS_NAME = re.compile(r"(?i)requirements|constraints|conf|param|args|opts|options|settings|CMakeLists|Dockerfile")
_RESULT_NAME = re.compile(
    r"(?i)(?<![a-z])(results?|metrics?|scores?|stats|summary|history|logs?|preds?|out(puts?)?)(?![a-z])"
)
_DOCUMENT_NAME = re.compile(r"(?i)readme|licen[cs]e|notice|authors|copying|changelog|todo")
_SECRET_NAME = re.compile(
    r"(?i)(?<![a-z])(secrets?|credentials?|(?<![_-])token|(hf|api|access|auth|wandb)_token|passwords?|api_?keys?)(\.(?!py$)\w+)?$|^secrets?\.py$|kaggle\.json"
)

_DATASET_NAME = re.compile(r"""data(?:sets?)?(?=["'/\s;&]|$)""")
_FILE_WORD = r"([^\s<>|;&()]+)"
_VARIABLE = re.compile(r"\$(?:\{[^}]*\}|\w+)")
_APPENDED = re.compile(rf"(?:>>|\btee\s+(?:-a|--append)\s)\s*{_FILE_WORD}")
_OVERWRITTEN = re.compile(
    rf"(?:(?<!>)>(?!>)|\btee\s+(?!-)|\b(?:cp|mv)\s+(?:-\S+\s+)*\S+\s|\b(?:sed|yq|perl)\s+-\w*i\b[^;&|\n]*\s)\s*{_FILE_WORD}"
)
_ASKS_FOR_FOLDER = r"""(?:exists\(|isdir\(|-[de] )["']?(?:\./)?{}/?["' ]"""


class FolderKind(Enum):
    """What a folder's name says of the files in it."""

    CODE = auto()
    CONFIG = auto()
    """It and all below it are configuration, whatever their names: Hydra has `conf/dataset` and `conf/wandb`."""
    RESULTS = auto()
    """It is named like results or data, and may still be a package."""
    OTHER = auto()
    """Nothing in it is code."""


def folder_kind(name: str, parent: FolderKind) -> FolderKind:
    """Classify a folder by its name and by the folder that it lies in."""
    if parent is FolderKind.CONFIG and not name.startswith((".", "__")):
        return parent
    if _FOLDER_WITHOUT_CODE.fullmatch(name):
        return FolderKind.OTHER
    if parent is FolderKind.RESULTS or _RESULTS_FOLDER.fullmatch(name):
        return FolderKind.RESULTS
    return FolderKind.CONFIG if _CONFIG_FOLDER.match(name) else FolderKind.CODE


def is_generated(entries: Collection[str]) -> bool:
    """Tell whether a folder with these entries is a virtual or a conda environment, or was made by a fetch."""
    return any(mark in entries for mark in _MARKS_OF_GENERATED)


def is_source(name: str) -> bool:
    """Tell whether a file is a program's text."""
    return name.endswith(SOURCE_SUFFIXES)


def may_hold_secret(name: str) -> bool:
    """Tell whether a file is named like one with a password, as `.env` and `secrets.yaml` are."""
    return name.startswith(".") or bool(_SECRET_NAME.search(name))


def is_code(name: str, folder: FolderKind, is_beside_source: bool = False) -> bool:
    """Tell whether a file of that name, in a folder of that kind, is source or configuration."""
    if may_hold_secret(name):
        return False
    if is_source(name):
        return True
    if folder is FolderKind.RESULTS:
        return is_beside_source and name.endswith(_YAML)
    if name.endswith(_CONFIG_SUFFIXES):
        return True
    if "." not in name or name.endswith(".json"):
        return folder is FolderKind.CONFIG or not (_RESULT_NAME.search(name) or _DOCUMENT_NAME.match(name))
    if name.endswith((".txt", ".in")):
        return folder is FolderKind.CONFIG or bool(_SETTINGS_NAME.search(name))
    return name.startswith("Dockerfile")


def largest_code(name: str) -> int:
    """Return the size in bytes beyond which a file of that name is data."""
    return MAX_SOURCE_BYTES if is_source(name) else MAX_CONFIG_BYTES


def is_job_file(name: str, content: bytes) -> bool:
    """Tell whether a file describes a job. Other seeds or another card do not make other code."""
    return name.endswith(_YAML) and bool(re.search(rb'(?m)^(?:\xef\xbb\xbf)?command\s*:|"command":', content))


def is_disposable(path: str) -> bool:
    """Tell whether a file that a run has written is a cache of Python's or git's, which means nothing elsewhere."""
    return path == ".git/index" or "__pycache__" in path.split("/")


def dataset_folders_named(text: str) -> set[str]:
    """Return the dataset folders that a program's text names as a path."""
    named = set()
    for match in _DATASET_NAME.finditer(text):
        before, after = text[max(match.start() - 2, 0) : match.start()], text[match.end() : match.end() + 1]
        is_quoted, begins_path = {before[-1:], after} <= {"'", '"'}, after == "/" and not re.search(r"[\w/.-]$", before)
        if before == "./" or is_quoted or begins_path:
            named.add(match[0])
    return named


def asks_whether_it_exists(text: str, folder: str) -> bool:
    """Tell whether a program checks for a dataset folder, as one does that downloads into it only if it is missing."""
    return bool(re.search(_ASKS_FOR_FOLDER.format(folder), text))


def appended_by_shell(script: str, workdir: str) -> set[str]:
    """Return the paths that a shell script appends to, as far as its text shows."""
    return {path for path in _paths(_APPENDED, script, workdir) if "$" not in path}


def overwritten_by_shell(script: str, workdir: str) -> set[str]:
    """Return the paths that a shell script writes anew, as far as its text shows."""
    return _paths(_OVERWRITTEN, script, workdir)


def written_by_shell(script: str, workdir: str) -> set[str]:
    """Return glob patterns for the paths that a shell script writes. A bare variable could be any file, so is none."""
    paths = _paths(_APPENDED, script, workdir) | _paths(_OVERWRITTEN, script, workdir)
    return {each for path in paths if not (each := _VARIABLE.sub("*", glob.escape(path))).endswith("/*")}


def _paths(pattern: re.Pattern[str], script: str, workdir: str) -> set[str]:
    words = (re.sub(r"""["']""", "", word) for word in pattern.findall(script))
    return {posixpath.normpath(posixpath.join(workdir, word)) for word in words}
