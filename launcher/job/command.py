"""Turns a job's command, as typed, into the arguments that a container runs."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from launcher.job.arguments import check_inner_shell, with_arguments
from launcher.job.definition import Command, Job
from launcher.job.pipes import allow_sigpipe
from launcher.job.shell import PLACEHOLDER, SHELL, Quoting, find, is_compound, quote, quoting

_PYTHON = r"(?:[\w./-]*/)?python[0-9.]*"
SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_NEEDS_OWN_SHELL = re.compile(r"\s*(?:\w+=|#|(?:exec|cd|source|export|time|eval|\.)\s)")

# $0 is the script. NGC images switch on forward compatibility in bash's start-up files, so prefer bash.
_RUN_SCRIPT = (
    'command -v bash >/dev/null && exec bash -o pipefail -c "$0" command "$@"; '
    '(set -o pipefail) 2>/dev/null && exec sh -o pipefail -c "$0" command "$@"; '
    'exec sh -c "$0" command "$@"'
)
# $0 is a file, which need not be executable. Its first line is read at the start, from the run's own code.
# If that ends in CRLF, the shell gets the file's text without them.
_RUN_FILE = (
    '[ -f "$0" ] || exec {env}"$0" "$@"; read -r launch_line <"$0"; launch_cr=$(printf "\\r"); '
    'case $launch_line in "#!"*) launch_with=${{launch_line#??}};; '
    '*) case ${{0##*/}} in *.*) launch_with=$(command -v bash || echo sh);; *) exec {env}"$0" "$@";; esac;; esac; '
    'set -f; launch_with=${{launch_with%"$launch_cr"}}; case "$launch_with $launch_line" in *"sh "*"$launch_cr") '
    'exec {env}$launch_with -c "$(sed "s/$launch_cr\\$//" "$0")" "$0" "$@";; esac; exec {env}$launch_with "$0" "$@"'
)
# Untrapped, the shell dies of SIGTERM at once and the container with it. A trap waits for the running command.
_OUTLAST_COMMAND = "trap 'exit 143' TERM; "
_STOP_AT_FAILURE = "set -e; "

_QUOTES = {Quoting.DOUBLE: ('"', '"'), Quoting.SINGLE: ("'", "'"), Quoting.ANSI: ("'", "$'")}
"""How to close a quotation, and to open it again."""


def words_of(command: Command) -> tuple[str, ...]:
    """Return the words of a list, or a script as one word."""
    return (command,) if isinstance(command, str) else command


def variable_for(placeholder: str) -> str:
    """Return the environment variable that holds a placeholder's value."""
    return "LAUNCH_JOB_ID" if placeholder == "job.id" else "LAUNCH_PARAM_" + placeholder.replace(".", "_")


def fill(text: str, values: Mapping[str, str]) -> str:
    """Replace placeholders in text that no shell reads. Those without a value stay."""
    return PLACEHOLDER.sub(lambda match: values.get(match[1].strip(), match[0]), text)


def for_all_parameters(job: Job) -> set[str]:
    """Return which of `args` and `overrides` the command uses. A parameter of such a name goes first."""
    return placeholders(" ".join(words_of(job.command))) & {"args", "overrides"} - job.sweep.keys()


def command_of(job: Job) -> Command:
    """Return the command of one run, with `${{ args }}` and `${{ overrides }}` written out."""
    if not (kinds := for_all_parameters(job)):
        return job.command
    from launcher.job.all_parameters import written_out

    return written_out(job, kinds)


def arguments(
    command: Command,
    args: Sequence[str] = (),
    values: Mapping[str, str] = {},
    torchrun: Sequence[str] = (),
    entrypoint: Sequence[str] = (),
    env: Mapping[str, str] = {},
) -> tuple[str, ...]:
    """Build the container's arguments, the job's own entrypoint included. `torchrun` takes the place of `python`.

    In a script, each placeholder becomes a reference to its `variable_for`, which the caller must set in `env`.
    """
    if _takes_script(entrypoint) and len(words_of(command)) == 1:
        return (*entrypoint, _script(words_of(command)[0], args, torchrun), "sh", *args)
    if entrypoint and (joined := _after_entrypoint(entrypoint, command)):
        return arguments(joined, args, values, torchrun, env=env)
    if isinstance(command, tuple):
        if args:
            check_inner_shell(command)
        words = [fill(word, values) for word in (_list_under(torchrun, command) if torchrun else command)]
        return (*(_file_runner(env) if script_file(tuple(words)) else ()), *words, *args)
    script = _script(command, args, torchrun)
    if script_file(command):
        script = f"{shlex.join(_file_runner(env))} {script.lstrip()}"
    return (*entrypoint, "sh", "-c", _RUN_SCRIPT, script, *args)


def restoring(env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the words that give a program the variables which a shell before it drops: those with names like a.b."""
    dropped = [f"{name}={value}" for name, value in env.items() if not name.isidentifier()]
    return ("env", *dropped) if dropped else ()


def script_file(command: Command) -> str | None:
    """Return a command's one program, if its name may be a shell script's. Such a file runs as its first line says."""
    if isinstance(command, str):
        command = () if is_compound(command) else tuple(command.split())
    program = "".join(command[:1])
    has_suffix = program.endswith(SCRIPT_SUFFIXES) and not re.match(r"\w+=|#", program)
    return program if has_suffix or re.fullmatch(r"[\w.][\w./-]*/[\w-]+", program) else None


def _file_runner(env: Mapping[str, str]) -> tuple[str, ...]:
    return "sh", "-c", _RUN_FILE.format(env="".join(f"{shlex.quote(word)} " for word in restoring(env)))


def _script(command: str, args: Sequence[str], torchrun: Sequence[str]) -> str:
    script = _with_variables(command)
    if torchrun:
        script = _script_under(torchrun, script)
    if args:
        script = with_arguments(script)
    return _OUTLAST_COMMAND + _STOP_AT_FAILURE + allow_sigpipe(script) if is_compound(script) else script


def _after_entrypoint(entrypoint: Sequence[str], command: Command) -> Command | None:
    """Append a command to an entrypoint, as Compose does. Return None for a script, which it must get whole."""
    if isinstance(command, tuple):
        return (*entrypoint, *command)
    if is_compound(command) or _NEEDS_OWN_SHELL.match(command):
        if not _runs_any_command(entrypoint):
            raise ValueError(
                f"is a script for a shell, and the entrypoint {entrypoint[0]} takes only arguments; "
                "write all of it as the command, with `entrypoint: []`"
            )
        return None
    if re.search(r"[$`*?~{\[#;\\]", command):
        return f"{shlex.join(entrypoint)} {command.lstrip()}"
    return (*entrypoint, *shlex.split(command))


def _takes_script(entrypoint: Sequence[str]) -> bool:
    """Tell whether an entrypoint ends like `bash -c`."""
    has_shell = any(re.fullmatch(SHELL, word) for word in entrypoint)
    return has_shell and bool(re.fullmatch(r"-[a-z]*c[a-z]*", entrypoint[-1]))


def _runs_any_command(entrypoint: Sequence[str]) -> bool:
    """Tell whether an entrypoint may be one that runs its arguments, unlike Python, a bare shell or `bash -c`."""
    is_python = any(re.fullmatch(rf"{_PYTHON}|torchrun|\S*\.py", word) for word in entrypoint)
    is_bare_shell = re.fullmatch(rf"{SHELL}( -\S+)*", " ".join(entrypoint))
    return not (is_python or is_bare_shell or _takes_script(entrypoint))


def entrypoint_for_other_commands(job: Job) -> tuple[str, ...] | None:
    """Return the entrypoint for a job's `prepare` step, shell or notebook: its own, unless that could not run them."""
    return job.entrypoint if _runs_any_command(job.entrypoint or ()) else ()


def with_commas(command: Command) -> Command:
    """Return a command, or raise ValueError if it is a whole line in brackets."""
    if isinstance(command, tuple) and len(command) == 1 and re.match(r"[\w.-]+ ", command[0]):
        raise ValueError("a list needs a comma between its words; or drop the brackets")
    return command


def run_as_shell_line(job: Job, values: Mapping[str, str]) -> str:
    """Write a job's command as `as_shell_line` does. Without values, as for a whole sweep, all placeholders stay."""
    return as_shell_line(command_of(job) if values else job.command, job.args, values)


def as_shell_line(command: Command, args: Sequence[str], values: Mapping[str, str]) -> str:
    """Write a run's command as it would be typed into a shell, with the values in place of the placeholders."""
    if isinstance(command, tuple):
        return " ".join(map(quote, [*(fill(word, values) for word in command), *args]))
    marks = quoting(command)

    def value(match: re.Match[str]) -> str:
        if (text := values.get(match[1].strip())) is None or text == quote(text):
            return match[0] if text is None else text
        if marks[match.start()] is Quoting.DOCUMENT:
            return re.sub(r"[$`\\]", r"\\\g<0>", text)
        closing, opening = _QUOTES.get(marks[match.start()], ("", ""))
        return closing + quote(text) + opening

    script = PLACEHOLDER.sub(value, command).strip()
    if not args:
        return script
    if with_arguments(script) == f'{script} "$@"' and not re.search(r"\$\{?[1-9#]", script):
        return " ".join([script, *map(quote, args)])
    return " ".join(map(quote, ["bash", "-c", with_arguments(script), "command", *args]))


def program_name(command: Command) -> str:
    """Name a job after what its command runs: `train` for `python -u train.py`."""
    text = " ".join(words_of(command))
    script_or_module = re.search(r"([\w.-]+)\.(?:py|sh|sbatch|slurm)\b|\s-m\s+([\w.]+)", text)
    found = script_or_module or re.match(r"\s*(?:\S*/)?(\w[\w.-]*)", text)
    return (found[found.lastindex or 0].strip(".")[:60] if found else "") or "job"


def needs_group_signal(command: Command) -> bool:
    """Tell whether a shell stands between the init process and the program, and would keep SIGTERM from it."""
    return isinstance(command, str) and is_compound(command)


def placeholders(text: str) -> set[str]:
    """Return the names of the `${{ … }}` placeholders in the text."""
    return {name.strip() for name in PLACEHOLDER.findall(text)}


def check_placeholders(text: str, parameters: Collection[str]) -> None:
    """Raise ValueError for a placeholder that is neither a parameter nor `job.id`."""
    known = [*parameters, "job.id"]
    for match in PLACEHOLDER.finditer(text):
        if match[1].strip() not in known:
            raise ValueError(f"{match[0]} is not defined under `sweep`; you can use {', '.join(known)}")


def check_command(job: Job) -> None:
    """Raise ValueError for whatever `arguments` could not do for some run of the job."""
    for text in words_of(job.command):
        check_placeholders(text, job.sweep)
    if not job.entrypoint:
        with_commas(job.command)
    arguments(job.command, job.args, torchrun=["torchrun"] if job.torchrun else [], entrypoint=job.entrypoint or ())
    if isinstance(job.command, str) or _takes_script(job.entrypoint or ()):
        for match in find(PLACEHOLDER.pattern, words_of(job.command)[0], Quoting.ARITHMETIC):
            # In arithmetic, bash runs commands that it finds in a variable's value.
            if not all(re.fullmatch(r"-?[0-9]+", value) for value in job.sweep.get(match[1].strip(), ["id"])):
                raise ValueError(f"{match[0]} stands in shell arithmetic, so it must be a whole number")


def _with_variables(script: str) -> str:
    marks = quoting(script)

    def reference(match: re.Match[str]) -> str:
        variable = variable_for(match[1].strip())
        if (mark := marks[match.start()]) in (Quoting.ESCAPED, Quoting.VERBATIM):
            raise ValueError(f"{match[0]} stands where the shell expands nothing; read the variable {variable}")
        if mark is Quoting.ARITHMETIC:
            return f"${{{variable}}}"
        # ${A+"$A"} is the whole value wherever the shell expands anything, in double quotes or not.
        closing, opening = ("", "") if mark is Quoting.DOUBLE else _QUOTES.get(mark, ("", ""))
        return f'{closing}${{{variable}+"${variable}"}}{opening}'

    return PLACEHOLDER.sub(reference, script)


def _list_under(torchrun: Sequence[str], words: Sequence[str]) -> tuple[str, ...]:
    at = next((index for index, word in enumerate(words) if re.fullmatch(_PYTHON, word)), len(words))
    rest = words[at + 2 :] if words[at + 1 : at + 2] == ("-u",) else words[at + 1 :]
    _check_python_arguments(rest)
    return (*words[:at], *torchrun, *rest)


def _script_under(torchrun: Sequence[str], script: str) -> str:
    calls = find(rf"(?<![^\s;&|]){_PYTHON}(?:[ \t]+-u)?(?=\s)", script, Quoting.BARE)
    if len(calls) != 1:
        raise ValueError(f"with torchrun it must call `python SCRIPT` once, not {len(calls)} times")
    _check_python_arguments(script[calls[0].end() :].split())
    return script[: calls[0].start()] + shlex.join(torchrun) + script[calls[0].end() :]


def _check_python_arguments(words: Sequence[str]) -> None:
    if not (words and words[0]) or (words[0].startswith("-") and words[0] != "-m"):
        raise ValueError("torchrun takes `python SCRIPT` or `python -m MODULE`, and no other option of Python's")
