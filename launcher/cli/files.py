"""Commands about job files and set-up. They need no GPU and no Docker."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

import click

from launcher.cli import options
from launcher.cli.errors import show_error
from launcher.cli.output import print_json, printable, say, warn
from launcher.document import DocumentError
from launcher.errors import Exit, LaunchError
from launcher.job.advice import file_warnings
from launcher.job.definition import Override
from launcher.job.keys import json_schema
from launcher.job.load import from_command_line, load
from launcher.values import replace


@click.command()
@click.argument("files", metavar="JOB.yaml…", nargs=-1, required=True, type=click.Path(readable=False))
@options.overrides
def validate(files: tuple[str, ...], overrides: tuple[str, ...], as_json: bool) -> int:
    """Check job files. Needs no GPU and no Docker.

    \b
    Example:
      launch validate job.yaml sweep.yaml
    """
    results: list[dict[str, object]] = []
    errors: list[LaunchError] = []
    for file in files:
        try:
            job = load(file, overrides)
        except DocumentError as error:
            show_error(error, as_json, document=False)
            errors.append(error)
            results.append({"file": file, "ok": False, "error": error.to_json()})
            continue
        warnings = list(file_warnings(job))
        for warning in warnings:
            warn(f"{file}: {warning}")
        results.append({"file": file, "ok": True, "runs": job.grid_size or 1, "warnings": warnings})
        if not as_json:
            click.echo(printable(f"{file}: ok") + (f", {job.grid_size} runs" if job.grid_size > 1 else ""))
    if as_json:
        print_json({"ok": not errors, "files": results} | ({"error": errors[0].to_json()} if errors else {}))
    return Exit.JOB_FILE if errors else 0


@click.command()
def schema(as_json: bool) -> None:
    """Print the JSON Schema of job files, for editors.

    \b
    Example:
      launch schema > job.schema.json
    """
    print_json(json_schema())


@click.command(cls=options.TakesWords, usages=["[FOLDER] [OPTIONS] [-- COMMAND…]"])
@click.argument("folder", required=False, type=click.Path(file_okay=False))
@options.changing_keys
def init(folder: str | None, words: list[str], as_json: bool, **flags: Any) -> None:
    """Write a starter project, or the job file for a command.

    \b
    Examples:
      launch init my-project
      launch init --gpu-memory 10GiB -- python train.py
    """
    import json  # `launch validate` does not need it.

    overrides = options.overrides_from(flags)
    if folder is None and not overrides and len(words) == 1 and not _is_command(words[0]):
        folder, words = words[0], []  # `--` also ends the options before a folder.
        say(f"{folder} is taken for a folder; for a command of one word, type: launch init . -- {folder}")
    folder = folder or "."
    if words or overrides:
        missing = "these options are for the job file of a command; add one, like -- python train.py"
        options.check_command(words, flags, missing)
        contents = {Path(folder, "job.yaml"): _job_file(folder, words, overrides)}
    else:
        contents = _starter_project(folder)
    contents[Path(folder, "job.schema.json")] = json.dumps(json_schema(), indent=2).encode() + b"\n"
    if taken := [str(file) for file in contents if os.path.lexists(file)]:
        message = f"nothing was written, so as not to overwrite {', '.join(taken)}"
        raise LaunchError(Exit.USAGE, "exists", message, "Name a folder that does not exist yet: launch init FOLDER")
    try:
        os.makedirs(folder, exist_ok=True)
        for file, content in contents.items():
            file.write_bytes(content)
    except OSError as error:
        message = f"cannot write {error.filename or folder}: {error.strerror}"
        raise LaunchError(
            Exit.USAGE, "folder", message, "Name a folder that you can write to: launch init FOLDER"
        ) from None
    say(f"wrote {', '.join(map(str, contents))}\n  next: launch {shlex.quote(str(Path(folder, 'job.yaml')))}")
    if as_json:
        print_json({"files": list(map(str, contents))})


def _is_command(word: str) -> bool:
    return os.path.isfile(word) or (bool(re.search(r"\.(py|sh)\b", word)) and not os.path.isdir(word))


def _starter_project(folder: str) -> dict[Path, bytes]:
    starter = Path(__file__).parent.parent / "starter"
    name = re.sub(r"[^\w.-]+", "-", Path(folder).resolve().name, flags=re.ASCII).strip("-.") or "job"
    job = (starter / "job.yaml").read_bytes().replace(b"name: starter", f'name: "{name}"'.encode())
    return {Path(folder, "job.yaml"): job, Path(folder, "train.py"): (starter / "train.py").read_bytes()}


def _job_file(folder: str, words: list[str], overrides: list[Override]) -> bytes:
    """Return a file for that folder which runs what `launch -- WORDS` would run here."""
    from launcher.job.export import as_file  # `launch validate` does not need it.

    job = from_command_line(words, overrides)
    if job.args:
        raise click.UsageError("a job file has no arguments; put them into its command")
    text = as_file(replace(job, file=os.path.abspath(Path(folder, "job.yaml"))))
    return f"# yaml-language-server: $schema=job.schema.json\n{text}".encode()


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str, as_json: bool) -> None:
    """Print the script that completes commands and job ids.

    The first line goes into ~/.bashrc.

    \b
    Examples:
      eval "$(launch completion bash)"
      launch completion fish > ~/.config/fish/completions/launch.fish
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    script = completer(ctx.find_root().command, {}, "launch", "_LAUNCH_COMPLETE").source()
    if as_json:
        print_json({"script": script})
    else:
        click.echo(script)
