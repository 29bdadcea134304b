"""The command `tensorboard`."""

import signal
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import click

from launcher.api.handle import find
from launcher.api.tensorboard import REFRESH_EVERY_S, LogFolder, serve
from launcher.cli import options
from launcher.cli.output import print_json, say
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.plan.ports import tunnel


@click.command()
@options.job_ids(required=True)
@click.option("--port", type=click.IntRange(1, 65535), help="The port on 127.0.0.1. Default: a free one.")
def tensorboard(names: tuple[str, ...], port: int | None, as_json: bool) -> None:
    """Serve TensorBoard over jobs and sweeps, until Ctrl-C.

    It shows the event files that each run has written, beside its code or in its output folder, also while it runs.

    \b
    Examples:
      launch tensorboard tune
      launch tensorboard gcn sage --port 6006
    """
    jobs = [find(name) for name in names]
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the folder is removed.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="launch-tensorboard-") as path:
        folder = LogFolder(Path(path), jobs)
        folder.refresh()
        if folder.is_empty and not folder.unfinished:
            hint = f"A script writes them with a SummaryWriter. `launch curves {jobs[0].id}` shows a job's `metrics`."
            raise LaunchError(Exit.NO_RESULT, "no_events", f"found no event files of {', '.join(names)}", hint)
        url = serve(folder.path, port or 0)
        if as_json:
            print_json({"url": url})
            sys.stdout.flush()
        say(f"TensorBoard is at {url}\n  from another machine, first: {tunnel([urlsplit(url).port or 80])}")
        while True:
            time.sleep(REFRESH_EVERY_S)
            with suppress_and_log("look for new event files", LaunchError):
                folder.refresh()
