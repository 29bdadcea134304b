"""Commands that start a job: `run` and `rerun`."""

import os
import shlex
import sys
from typing import Any

import click
import msgspec

from launcher.api import submit
from launcher.api.finding import find
from launcher.chosen_host import is_elsewhere
from launcher.cli import options, report
from launcher.cli.output import print_json, say, warn
from launcher.cli.viewer import submit_and_follow, submit_options
from launcher.job.load import from_command_line, from_file_or_script, load
from launcher.runs.submission import Preview
from launcher.values import replace


@click.command(
    cls=options.TakesWords,
    usages=[
        "JOB.yaml [OPTIONS] [-- ARGS…]",
        "SCRIPT.sh [OPTIONS] [-- ARGS…]",
        "[OPTIONS] -- COMMAND…",
        "[JOB.yaml] --commands FILE [OPTIONS] [-- ARGS…]",
    ],
)
@options.optional_file
@click.option("--commands", type=click.Path(readable=False), metavar="FILE", help="A run for each line; - is stdin.")
@click.option("--independent", is_flag=True, help="No line of --commands needs what another makes.")
@options.changing_keys
@click.option("--dry-run", is_flag=True, help="Print the request that a run would submit, and start nothing.")
@options.submitting
def run(file: str | None, words: list[str], dry_run: bool, **flags: Any) -> int:
    """Run a job file, a shell script or a command. The word `run` may be left out.

    ARGS are appended to the job's command exactly as typed. The job's output and exit code are this
    command's. Ctrl-C stops the job; if the terminal is lost, it goes on, and `launch logs -f` finds it.

    \b
    Examples:
      launch job.yaml -- --lr 0.01
      launch job.yaml --set timeout=2h --detach
      launch --gpu-memory 10GiB -- python train.py --lr 0.01
    """
    overrides = options.overrides_from(flags)
    commands, independent = flags["commands"], flags["independent"]
    if independent and commands is None:
        raise click.UsageError("--independent goes with --commands FILE")
    if file is None and commands is None:
        options.check_command(words, flags, "give a job file, or a command after --, like launch -- python train.py")
    with report.refusal_to_ci(os.path.splitext(os.path.basename(file or "job"))[0], flags["junit"], flags["as_json"]):
        job = options.staged_job()
        if job is None and commands is not None:
            job = load(file or {}, overrides, words, commands=commands, independent=independent)
        elif job is None:
            job = from_command_line(words, overrides) if file is None else from_file_or_script(file, overrides, words)
    chosen = submit_options(flags | {"dry_run": dry_run})
    if chosen["terminal"] is not None and is_elsewhere():
        return options.run_on(submit.host_for_job(job, chosen), job)
    if dry_run:
        return _show_preview(submit.dry_run(job, **chosen), flags["as_json"])
    return submit_and_follow(lambda: submit.submit(job, **chosen), job.name, flags)


@click.command()
@options.job_id
@click.option("--resume", is_flag=True, help="Keep the output folder, and any checkpoint in it.")
@click.option("--failed", is_flag=True, help="Of a sweep, only the runs that did not succeed.")
@click.option("--same-code", is_flag=True, help="Run the code as it was submitted, and not as it is now.")
@options.choosing_the_best
@options.changing_keys
@options.submitting
def rerun(name: str, **flags: Any) -> int:
    """Run a recorded job again. Its file is not read again.

    \b
    Examples:
      launch rerun sage --resume
      launch rerun sage --failed --set gpus.memory=20GiB
      launch rerun tune --best-per model --set 'sweep.seed={from: 0, to: 9}'
    """
    from launcher.api.rerun import rerun  # A launch does not need it.

    record, chosen = find(name).record(), submit_options(flags)
    if record.host and chosen["terminal"] is not None:
        return options.run_on(record.host, record.job, is_recorded=True, with_project=not flags["same_code"])
    chosen["tied"] &= not record.host
    record = replace(record, job=options.staged_job() or record.job)
    which: dict[str, Any] = {key: flags[key] for key in ("resume", "failed", "same_code", "max", "min", "best")}
    which |= {"best_per": options.split_names(flags["best_per"]), "overrides": options.overrides_from(flags)}
    return submit_and_follow(lambda: rerun(record, **which, **chosen), record.name, flags)


def _show_preview(preview: Preview, as_json: bool) -> int:
    for warning in preview.warnings:
        warn(warning)
    if as_json:
        print_json({key: value for key, value in msgspec.to_builtins(preview).items() if value is not None})
        return 0
    for number, gpu in enumerate(preview.gpus):
        say(f"cuda:{number} = GPU {gpu.index} ({gpu.name})")
    text = preview.script
    if preview.docker:
        end = len(preview.docker) - len(preview.command) - 1
        lines = [preview.docker[:4], *([flag] for flag in preview.docker[4:end]), preview.docker[end:]]
        text = " \\\n  ".join(map(shlex.join, lines)) + "\n"
    sys.stdout.buffer.write((text or "").encode(errors="surrogateescape"))  # As the job gets it, whatever the locale.
    return 0
