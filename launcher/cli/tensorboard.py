"""The command `tensorboard`."""

import signal
import sys
from contextlib import closing
from urllib.parse import urlsplit

import click

from launcher.api.tensorboard import keep_serving
from launcher.cli import options
from launcher.cli.output import print_json, say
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
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the folder is removed.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with closing(keep_serving(names, port)) as urls:
        for host, url in urls:
            if as_json:
                print_json({"url": url})
            hint = "" if host else f"\n  from another machine, first: {tunnel([urlsplit(url).port or 80])}"
            say(f"TensorBoard is at {url}{hint}")
