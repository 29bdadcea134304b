"""Warnings about a job file that is valid, but is unlikely to do what its author meant."""

import os
import re
from collections.abc import Iterator

from launcher.errors import suppress_and_log
from launcher.job import sbatch
from launcher.job.arguments import only_prints_arguments
from launcher.job.command import for_all_parameters, placeholders, variable_for, words_of
from launcher.job.container import leads_to_gpu
from launcher.job.definition import DATA_DIR, Command, Job
from launcher.job.scripts import Script, all_scripts, format_problem, lost_options
from launcher.job.shell import Quoting, find

_INTERACTIVE = r"(?:\S*/)?(?:(?:ba|da|a|z|fi)?sh|i?python[0-9.]*)(?: +(?:-[il]+|--login))*"
_KEEPS_ALIVE = r"sleep +inf(?:inity)?|tail +-[fF] +/dev/null"
_STARTS_A_LINE = (
    r"(?:python[0-9.]*|pip3?|torchrun|bash|sh|cd|export|source|conda|apt|apt-get|wget|curl|git|mkdir|uv) +\S"
)
_SHELL_OPERATORS = ("&&", "||", "|", ">", ">>", "2>&1")
_RANGE = (
    r"(?:list\(|\w+\.)*(?:a?range|linspace|logspace|(?:log_?)?uniform|randint|interval|choice)\(|\$\(seq |\.\.\.$|…$"
    r"|\{?-?[0-9.e-]*[0-9] *(?:\.\.\.?|…| to ) *-?[0-9]"
)
_USEFUL_WITHOUT_ROOT = ("IPC_LOCK", "SYS_PTRACE", "PERFMON", "SYS_NICE")
"""They also lift parts of the engine's seccomp filter, or stand beside an unlimited memlock, which is enough."""


def file_warnings(job: Job, has_terminal: bool = False) -> Iterator[str]:
    """Yield a warning for each likely mistake in a job."""
    commands = job.for_each_command()
    yield from dict.fromkeys(warning for each in commands for warning in _command_warnings(each, has_terminal))
    if job.prepare:
        yield from _list_warnings("prepare", job.prepare.command)
    yield from _mount_warnings(job)
    yield from _container_warnings(job)
    yield from _range_warnings(job)
    if job.pip:
        yield from _pip_warnings(job)
    for name, value in job.env.items():
        if found := re.search(rf"\$\{{?({re.escape(name)}|HOME|PWD)\b", value):
            yield f"env.{name} reaches the job as typed, with ${found[1]} not expanded; export it in the command"
    text = " ".join([*(word for each in (job, *commands) for word in words_of(each.command)), *job.env.values()])
    named = job.sweep.keys() if any(map(for_all_parameters, commands)) else placeholders(text)
    used = {job.key_of(name) for name in job.sweep if name in named or variable_for(name) in text}
    for name, values in job.sweep.items():
        if len(values) > 1 and job.key_of(name) not in used:
            yield f"neither command nor env uses ${{{{ {name} }}}}, so the runs differ only in {variable_for(name)}"


def _command_warnings(job: Job, has_terminal: bool) -> Iterator[str]:
    if isinstance(job.command, str):
        yield from _script_warnings(job.command)
        if job.args and only_prints_arguments(job.command):
            yield 'the arguments after -- are only printed, by `echo` or `printf`; put "$@" where they belong'
    if not job.entrypoint:
        yield from _list_warnings("command", job.command)
        yield from _interactive_warnings(job, has_terminal)
    for script in all_scripts(job):
        yield from _script_file_warnings(job, script)


def _script_file_warnings(job: Job, script: Script) -> Iterator[str]:
    if problem := format_problem(script, job.command):
        yield problem
    if options := lost_options(script):
        yield (
            f"`{script.shell} {script.name}` ignores the {options} on the script's first line, so a step can fail "
            "unnoticed; put `set -e` on its second line"
        )
    is_the_job = not job.has_file and job.command[:1] == (script.name,)
    if lines := [line for line in sbatch.directives(script.text) if not (is_the_job and sbatch.keys(line))]:
        from launcher.job.foreign_keys import answer_for

        answers = [f"--{line.name}: {answer}" for line in lines if (answer := answer_for(line.name))]
        yield "\n  ".join([f"{script.name}: #SBATCH {' '.join(map(str, lines))} has no effect here", *answers])


def _pip_warnings(job: Job) -> Iterator[str]:
    from launcher.job.requirements import IGNORED_OPTION, masked, without_comment

    if any(masked(line) != line for line in job.pip):
        yield "pip: a URL has a login, which is not stored, so `launch rerun` cannot build with it; write ${NAME}"
    for found in filter(None, map(IGNORED_OPTION.match, map(without_comment, job.pip))):
        yield f"pip: {found[1]} has no effect behind a package's name; make it an item of its own"


def _list_warnings(key: str, command: Command) -> Iterator[str]:
    if isinstance(command, str):
        return
    program = command[0]
    # An option's value may well be a line, as in `bash -c LINE`.
    has_lines = not any(word.startswith("-") for word in command) and any(
        re.match(_STARTS_A_LINE, word) for word in command[1:]
    )
    starts_with_line = re.match(r"[\w.-]+ |\S+ +-|\S+(\.sh|\.py|/python[0-9.]*) ", program)
    if starts_with_line or has_lines:
        yield (
            f"{key} is a list, which is one program and its arguments, and not lines for a shell; "
            f"write one string, with && between the steps: {key}: {' && '.join(command)}"
        )
    elif program in ("cd", "source", "export") or re.match(r"\w+=", program):
        yield f"{key} is a list, so no shell reads its `{program.partition('=')[0]}`; write it as one string"
    elif operator := next((word for word in command if word in _SHELL_OPERATORS), None):
        yield f"{key} is a list, so {program} gets {operator} as an argument; write it as one string"
    elif len(command) > 1 and re.match(r"\S+\.py +-", command[1]):
        yield f"{key} is a list, so {command[1]!r} is one argument; put commas between the words, or write one string"


def _interactive_warnings(job: Job, has_terminal: bool) -> Iterator[str]:
    line = " ".join(words_of(job.command)).strip()
    if re.fullmatch(_INTERACTIVE, line) and not job.args and not has_terminal:
        yield f"a job has no terminal, so {line} ends at once; `launch shell` gives you one in the job's container"
    elif re.fullmatch(_KEEPS_ALIVE, line):
        yield f"`{line}` holds the job's resources until it is cancelled; to work in a container, use `launch shell`"


def _mount_warnings(job: Job) -> Iterator[str]:
    if job.workspace_folder:
        yield "a mount on /workspace hides the image's examples"
    for point in filter(_has_entries, job.workspace_mount_points()):
        if point.name != "data":
            yield f"the launcher's own /workspace/{point.name} hides what is in {point}/; drop the mount on /workspace"
        elif not any(mount.target == DATA_DIR for mount in job.mounts):
            yield (
                f"the dataset cache at {DATA_DIR} hides what is in {point}/; drop `workdir` and the mount on "
                f"/workspace, since the code is mounted anyway, or add the mount {point}:{DATA_DIR}"
            )
    for point in filter(None, map(job.on_host, job.data_at)):
        if _has_entries(point):
            yield f"data_at: the dataset cache hides what is in {point}; move that into the cache, or drop data_at"
    for mount in job.mounts:
        if leads_to_gpu(mount.source):
            yield f"the mount {mount.source} gives the job no GPU; only `gpus` reserves a card and lets the job open it"
        if mount.source.startswith("/dev/infiniband") and not job.devices:
            yield f"Docker lets no job open the devices in a mount; write devices: [{mount.source}]"


def _container_warnings(job: Job) -> Iterator[str]:
    if job.env_file:
        from launcher.job.env_file import read_for_run

        yield from read_for_run(job).warnings
    for device in job.devices:
        if not os.path.exists(device.source):
            yield f"devices: this machine has no {device.source}, and the job cannot start where that is missing"
    if job.user != "root" and (names := [name for name in job.cap_add if name not in _USEFUL_WITHOUT_ROOT]):
        yield f"cap_add: only root's processes get {', '.join(names)}; add `user: root` if the job needs that itself"
    if "/tmp" in job.tmpfs and not {"exec", "noexec"} & set(job.tmpfs["/tmp"].split(",")):
        yield "tmpfs: kernels that torch compiles into /tmp cannot be loaded from there; add the option exec"


def _range_warnings(job: Job) -> Iterator[str]:
    for name, values in job.sweep.items():
        ends = re.fullmatch(r"(-?[0-9]{1,9}) *[-:] *([0-9]{1,9})", values[0]) if name == job.key_of(name) else None
        if ends and len(values) == 1 and int(ends[1]) < int(ends[2]):
            yield f"sweep.{name}: {values[0]} is taken as text; a range is {{from: {ends[1]}, to: {ends[2]}}}"
        elif text := next(filter(re.compile(_RANGE).match, values), None):
            yield f"sweep.{name}: {text} is taken as text; a range is {{from: 0, to: 9}}, or {{min: 0.1, max: 0.5}}"
        elif len(values) == 1 and re.fullmatch(r"-?[0-9][0-9.e-]*( +-?[0-9][0-9.e-]*)+", values[0]):
            yield f"sweep.{name}: {values[0]} is one value; several are a list: [{', '.join(values[0].split())}]"


def _has_entries(folder: os.PathLike[str]) -> bool:
    with suppress_and_log(f"list {folder}", OSError), os.scandir(folder) as entries:
        return any(not entry.name.startswith(".") for entry in entries)
    return False


def _script_warnings(script: str) -> Iterator[str]:
    of_hydra = r"\$\{[A-Za-z_]\w*(\.[\w.]+(:[^}]*)?|:[A-Za-z%][^}]*)\}"
    for match in find(of_hydra, script, Quoting.PARAMETER, Quoting.DOUBLE):
        yield f"the shell expands {match[0]} before the program sees it; write command as a list"
    if find(r" \\ ", script, Quoting.BARE):
        yield "YAML has joined the command's lines, so a backslash now escapes a space; drop it, or write `command: |`"
