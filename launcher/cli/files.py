"""Commands about job files and set-up. They need no GPU and no Docker."""

import os

import click

from launcher.cli import options
from launcher.cli.errors import show_error
from launcher.cli.output import print_json, printable, say, warn
from launcher.errors import Exit, LaunchError


@click.command()
@click.argument("files", metavar="JOB.yaml…", nargs=-1, required=True, type=click.Path(readable=False))
@options.overrides
@options.as_json
def validate(files: tuple[str, ...], overrides: tuple[str, ...], as_json: bool) -> int:
    """Check job files. Needs no GPU and no Docker."""
    from launcher.job.advice import file_warnings
    from launcher.job.load import JobFileError, load

    results: list[dict[str, object]] = []
    errors: list[LaunchError] = []
    for file in files:
        try:
            job = load(file, overrides)
        except JobFileError as error:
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
@options.as_json
def schema(as_json: bool) -> None:
    """Print the JSON Schema of job files, for editors."""
    from launcher.job.keys import json_schema

    print_json(json_schema())


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False))
@options.as_json
def init(folder: str, as_json: bool) -> None:
    """Write a starter project that runs at once."""
    import json
    import re
    import shlex
    from pathlib import Path

    from launcher.job.keys import json_schema

    starter = Path(__file__).parent.parent / "starter"
    name = re.sub(r"[^\w.-]+", "-", Path(folder).resolve().name, flags=re.ASCII).strip("-.") or "job"
    job = (starter / "job.yaml").read_bytes().replace(b"name: starter", f'name: "{name}"'.encode())
    contents = {
        Path(folder, "job.yaml"): job,
        Path(folder, "train.py"): (starter / "train.py").read_bytes(),
        Path(folder, "job.schema.json"): json.dumps(json_schema(), indent=2).encode() + b"\n",
    }
    if taken := [str(file) for file in contents if os.path.lexists(file)]:
        message = f"nothing was written, so as not to overwrite {', '.join(taken)}"
        raise LaunchError(Exit.USAGE, "exists", message, "Name a folder that does not exist yet: launch init FOLDER")
    try:
        os.makedirs(folder, exist_ok=True)
        for file, content in contents.items():
            file.write_bytes(content)
    except OSError as error:
        raise LaunchError(Exit.USAGE, "folder", f"cannot write {error.filename}: {error.strerror}") from None
    say(f"wrote {', '.join(map(str, contents))}\n  next: launch {shlex.quote(str(Path(folder, 'job.yaml')))}")
    if as_json:
        print_json({"files": list(map(str, contents))})


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@options.as_json
@click.pass_context
def completion(ctx: click.Context, shell: str, as_json: bool) -> None:
    """Print the script that completes commands and job ids.

    \b
    In ~/.bashrc:  eval "$(launch completion bash)"
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    script = completer(ctx.find_root().command, {}, "launch", "_LAUNCH_COMPLETE").source()
    print_json({"script": script}) if as_json else click.echo(script)
