"""What the text of a job's command and code shows of the files that it will use."""

import os
import posixpath
from collections.abc import Callable, Iterable

from launcher.job import PROJECT_DIR, Job
from launcher.job.command import as_shell_line
from launcher.project import rules
from launcher.project.code import CodeStore, FrozenCode


def shell_files(job: Job, code: FrozenCode, store: CodeStore, find: Callable[[str, str], set[str]]) -> set[str]:
    """Return the project's files that `find` sees in a run's command, and in the shell scripts that this names."""
    line = _command_line(job)
    named = (file for name, file in code.files.items() if name.endswith(".sh") and posixpath.basename(name) in line)
    return in_project(find("\n".join([line, *(os.fsdecode(store.read(file)) for file in named)]), job.workdir))


def dataset_folders_named(job: Job, code: FrozenCode, store: CodeStore) -> set[str]:
    """Return the dataset folders that the job's command or code names, and would not mind finding empty."""
    texts = [_command_line(job), *(os.fsdecode(store.read(file)) for file in code.files.values())]
    named = {name for text in texts for name in rules.dataset_folders_named(text)}
    return {name for name in named if not any(rules.asks_whether_it_exists(text, name) for text in texts)}


def in_project(paths: Iterable[str]) -> set[str]:
    """Return those of a container's paths that lie in the project, relative to that."""
    return {path.removeprefix(f"{PROJECT_DIR}/") for path in paths if path.startswith(f"{PROJECT_DIR}/")}


def _command_line(job: Job) -> str:
    if isinstance(job.command, tuple):
        return " ".join([*job.command, *job.args])
    return as_shell_line(job.command, job.args, job.parameters)
