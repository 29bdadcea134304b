"""Shows errors, and says what to type instead of a wrong command, option or argument."""

import os
import re
from collections.abc import Iterator

import click

from launcher.cli.output import fail, print_json, under_actions
from launcher.errors import LaunchError, usage_error
from launcher.spelling import closest

_OTHER_NAMES = {
    "run": ("submit", "start"),
    "status": ("ps", "queue", "top"),
    "history": ("list", "ls"),
    "logs": ("attach", "tail"),
    "show": ("inspect", "describe"),
    "cancel": ("kill", "stop"),
    "clean": ("prune",),
    "suspend": ("pause",),
    "resume": ("unpause",),
    "--version": ("version",),
}
"""Our commands, with what Docker and other launchers call them."""

_ADVICE = {
    "run": "Keys change with --set KEY=VALUE. A command, or the arguments for a job file, go after --.",
    "rerun": "The job keeps its arguments. Keys change with --set KEY=VALUE.",
    "update": "Keys change with --set KEY=VALUE.",
    "init": "A command goes after --.",
    "exec": "The command goes after --.",
}
"""By command, for an option or an argument that it does not take."""
_ADVICE_FOR_ARGUMENTS = _ADVICE | {
    "status": "It shows all jobs. For one, type `launch show ID`.",
    "history": "For the jobs of one name, type `launch history --name NAME`.",
    "clean": "It chooses jobs by their age, like `launch clean --older-than 7d`.",
}


def show_error(error: LaunchError, as_json: bool, document: bool = True) -> None:
    """Print an error. Without `document`, the caller prints the JSON."""
    fail(error.message, error.hint)
    if under_actions():
        from launcher.cli import github_actions

        github_actions.annotate("error", f"{error.message}\n{error.hint}", getattr(error, "where", ""), as_json)
    if as_json and document:
        print_json({"error": error.to_json()})


def advice_for_command(word: str) -> str | None:
    """Say what was probably meant by a first word that is no command, if that is known."""
    if os.path.isfile(f"{word}.yaml"):
        return f"Did you mean {word}.yaml?"
    if os.path.exists(word):
        return None
    if word in ("bash", "sh"):
        return "A script runs with `launch SCRIPT.sh`, as its first line says. `launch shell` opens a shell."
    if re.fullmatch(r"python[0-9]*|torchrun|nvidia-smi", word):
        return f"A job's command goes after --: launch -- {word} …"
    return next((f"Did you mean {ours!r}?" for ours, others in _OTHER_NAMES.items() if word in others), None)


def explain(misuse: click.ClickException) -> LaunchError:
    """Turn an error of Click's into ours, with what to type instead."""
    context: click.Context | None = getattr(misuse, "ctx", None)
    message, name = misuse.format_message(), (context and context.command.name) or ""
    hints: list[str | None] = []
    if context and isinstance(misuse, click.NoSuchOption):
        # Click's own guess is too far-fetched: it offers --image for --timeout.
        message = f"No such option {misuse.option_name!r}."
        hints = [next(_guesses(misuse.option_name, context), None), _ADVICE.get(name)]
    elif "extra argument" in message:  # Click has no type for this error.
        hints = [_ADVICE_FOR_ARGUMENTS.get(name)]
    hints.append(f"See `{context.command_path if context else 'launch'} --help`.")
    return usage_error(message, "\n".join(filter(None, hints)))


def _guesses(option: str, context: click.Context) -> Iterator[str]:
    """Yield what an unknown option may stand for, the likeliest first."""
    from launcher.job.foreign_keys import answer_for
    from launcher.job.keys import JOB

    own = [flag[2:] for each in context.command.get_params(context) for flag in each.opts if flag.startswith("--")]
    word = option.lstrip("-")
    if "set" in own and (key := word.replace("-", "_")) in JOB.schema["properties"]:
        yield f"`{key}` is a key of the job: type --set {key}=VALUE."
    if guess := closest(word, own) or next((flag for flag in own if word in flag.split("-")), None):
        yield f"Did you mean --{guess}?"
    if "set" in own and (answer := answer_for(word)):
        yield answer
