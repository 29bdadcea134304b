"""Serves TensorBoard over runs, from this process. It reads a folder of links, which follow the runs' files."""

import math
import os
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from launcher.api.finding import hosts_of
from launcher.api.handle import Handle, find_within
from launcher.errors import Exit, LaunchError, suppress_and_log, usage_error
from launcher.host.files import DRAFT_PREFIX
from launcher.job.command import words_of
from launcher.remote.calls import on, remote_callable
from launcher.remote.connection import Retry, UnreachableError
from launcher.remote.ssh import Tunnels
from launcher.runs.files import event_files
from launcher.runs.record import Record
from launcher.settings.load import load_settings

REFRESH_EVERY_S = 3
_MAX_LABEL_BYTES = 200


class LogFolder:
    """A folder with a subfolder for each run, which is named after its parameters and links to its event files."""

    def __init__(self, path: Path, jobs: Sequence[Handle]) -> None:
        self.path = path
        self.unfinished = list(jobs)
        """The jobs whose files may still appear or move."""
        self._state_dir = load_settings().state_dir
        self._labels: dict[str, str] = {}

    def refresh(self) -> None:
        """Link to the event files that are new or have moved."""
        in_project = cache(event_files.in_project)
        for job in list(self.unfinished):
            record = job.record()
            # The runs' files move when their whole sweep ends.
            root = find_within(record.sweep).record() if record.sweep else record
            for run in (run for run in record.runs_or_self if run.started_at or run.attempts):
                with suppress_and_log(f"link to the event files of {run.id}", OSError):
                    found = event_files.of_run(run, self._state_dir)
                    for name, file in (found or event_files.named_after(run, in_project(run.job.code))).items():
                        _link(self.path / self._labels.setdefault(run.id, label(run)) / name, file)
            if not root.active and root.supervisor_pid is None:
                self.unfinished.remove(job)

    @property
    def is_empty(self) -> bool:
        """Whether no event file has been found so far."""
        return not self._labels


def label(run: Record) -> str:
    """Return what TensorBoard calls a run: its name, its parameters or else its arguments, and its id."""
    typed = (*(() if run.job.has_file else words_of(run.job.command)), *run.job.args)
    words = [f"{name}={value}" for name, value in run.parameters.items()] or typed
    text = " ".join(" ".join([run.name, *words]).split()).replace("/", "_")
    text = text.replace("tfevents", "tf-events")  # TensorBoard would take the folder for an event file.
    return f"{text.encode(errors='replace')[:_MAX_LABEL_BYTES].decode(errors='ignore')} ({run.id})"


def keep_serving(names: Sequence[str], port: int | None) -> Generator[tuple[str | None, str]]:
    """Serve TensorBoard over jobs of one machine, while the caller iterates. Yield that host and the URL, once."""
    host, *others = dict.fromkeys(hosts_of(names))
    if others:
        raise usage_error("these jobs are on several machines", "Start a TensorBoard for each, or `launch fetch` them.")
    secret = os.urandom(16).hex()
    if host is None:
        yield from ((None, url) for url in _serve_here(list(names), port or 0, secret) if url)
        return
    retry, has_served = Retry(math.inf), False
    while True:
        try:
            with Tunnels(host) as tunnels:
                for url in filter(None, on(host, _serve_here)(list(names), 0, secret)):
                    port = tunnels.open(theirs := urlsplit(url).port or 80, port)
                    retry.reset()
                    if not has_served:
                        has_served = True
                        yield host, url.replace(f":{theirs}/", f":{port}/")
        except UnreachableError as error:
            if not has_served:
                raise
            retry.wait(error)


@remote_callable
def _serve_here(names: list[str], port: int, secret: str) -> Iterator[str]:
    """Yield the URL, and then an empty text now and then, by which a host notices that its client is gone."""
    jobs = [find_within(name) for name in names]
    with tempfile.TemporaryDirectory(prefix="launch-tensorboard-") as path:
        folder = LogFolder(Path(path), jobs)
        folder.refresh()
        if folder.is_empty and not folder.unfinished:
            hint = f"A script writes them with a SummaryWriter. `launch curves {jobs[0].id}` shows a job's `metrics`."
            raise LaunchError(Exit.NO_RESULT, "no_events", f"found no event files of {', '.join(names)}", hint)
        yield serve(folder.path, port, secret)
        while True:
            time.sleep(REFRESH_EVERY_S)
            with suppress_and_log("look for new event files", LaunchError):
                folder.refresh()
            yield ""


def serve(folder: Path, port: int, secret: str) -> str:
    """Start TensorBoard on 127.0.0.1, for as long as this process lives, and return its URL.

    It has no login, so the URL's path is a secret that keeps the machine's other users out.
    """
    try:
        from tensorboard import program  # It takes a second.

        board = program.TensorBoard()
    except ImportError as error:
        hint = "Install pyg-launch again, in an environment of its own, as `pipx` or `uv tool` makes."
        raise LaunchError(Exit.UNAVAILABLE, "tensorboard", f"cannot load TensorBoard: {error}", hint) from error
    board.configure(
        logdir=str(folder),
        host="127.0.0.1",
        port=port,
        path_prefix=f"/{secret}",
        load_fast="false",  # That reader is a second server, which any user of the machine could ask.
        reload_interval=REFRESH_EVERY_S,
        reload_multifile=True,
        reload_multifile_inactive_secs=-1,
    )
    try:
        return str(board.launch())
    except program.TensorBoardServerException as error:
        raise LaunchError(Exit.USAGE, "port_in_use", error.msg, "Drop --port to get a free one.") from None


def _link(link: Path, file: Path) -> None:
    if not (link.is_symlink() and link.readlink() == file):
        link.parent.mkdir(parents=True, exist_ok=True)
        (draft := link.with_name(DRAFT_PREFIX)).symlink_to(file)
        draft.replace(link)
