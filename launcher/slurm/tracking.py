"""Keeps the history true, from what the allocation has left in the mailbox and what the controller knows."""

import math
import signal
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace

from launcher.errors import Exit, LaunchError, folder_error
from launcher.host.locks import in_turn
from launcher.runs import outcome
from launcher.runs.log import Stream
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.settings import Settings
from launcher.slurm import cluster
from launcher.slurm.cluster import Entry
from launcher.slurm.mailbox import SETUP, Mailbox, job_name
from launcher.slurm.patience import overdue

_ASK_FIRST, _ASK_AT_MOST = 1.0, 15.0


class _Controller:
    """Asked ever less often, for all jobs at once. Starts and ends show in the mailbox without it."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.error: LaunchError | None = None
        self.asked_at = -math.inf
        self._pause = _ASK_FIRST

    def ask(self, if_older_than: float = math.inf) -> None:
        if time.monotonic() >= self.asked_at + min(self._pause, if_older_than):
            try:
                self.entries, self.error = cluster.own_jobs(), None
            except LaunchError as error:
                self.error = error
            self.asked_at, self._pause = time.monotonic(), min(1.3 * self._pause, _ASK_AT_MOST)

    def about(self, root: Record) -> dict[str, Entry]:
        name = job_name(root)
        return {entry.id: entry for entry in self.entries if entry.name == name}


_controller = _Controller()
_merged: dict[str, object] = {}


def alone(mailbox: Mailbox) -> AbstractContextManager[None]:
    return in_turn(mailbox.path / "lock", lambda: None)


def task_id(slurm_id: str, run: Record) -> str:
    return f"{slurm_id}_{run.number}" if run.sweep else slurm_id


def current(run_id: str, settings: Settings, with_runs: bool = True) -> Record:
    history = History(settings.state_dir)
    record = history.get(run_id, with_runs=False)
    if record.active:
        mailbox = Mailbox(settings.state_dir, record.root)
        _controller.ask(_ASK_FIRST if mailbox.stop_code(run_id) else math.inf)
        if _merged.get(mailbox.id) != (news := (mailbox.names(), _controller.asked_at)):
            _update(mailbox, history, settings)
            _merged[mailbox.id] = news
    record = history.get(run_id, with_runs)
    if record.active and _controller.error:
        return replace(record, warnings=(*record.warnings, f"this record may be out of date: {_controller.error}"))
    return record


def cancel(record: Record, settings: Settings, number: signal.Signals) -> None:
    record = History(settings.state_dir).get(record.id, with_runs=False)
    if not record.active:
        return
    code = Exit.INTERRUPTED if number == signal.SIGINT else Exit.TERMINATED
    # A job that starts from now on finds this, and stops by itself. On a full disk, the signal will do.
    with suppress(OSError):
        Mailbox(settings.state_dir, record.root).put(f"{record.id}.stop", int(code), once=True)
    name = job_name(record)
    # Never with a task's id: given a filter, scancel takes all waiting tasks with it.
    if record.sweep is None:
        cluster.scancel("--state=PENDING", f"--name={name}")
    ours = [each for each in cluster.own_jobs() if each.name == name and not each.ended]
    ours = [each for each in ours if record.sweep is None or each.id == record.slurm_id]
    if waiting := [each.id for each in ours if each.state not in ("RUNNING", "COMPLETING")]:
        cluster.scancel(*waiting)
    # A plain scancel would allow the site's KillWait instead of the job's stop_grace.
    if running := [cluster.address(each.id, each.number) for each in ours if each.state == "RUNNING"]:
        cluster.scancel("--batch", f"--signal={'QUIT' if number == signal.SIGQUIT else 'TERM'}", *running)


def _update(mailbox: Mailbox, history: History, settings: Settings) -> None:
    if not mailbox.path.exists():
        root = history.get(mailbox.id)
        history.save(
            outcome.lost(each, f"{mailbox.path} is gone") for each in (root, *(root.runs or ())) if each.active
        )
        return
    try:
        with alone(mailbox):  # Its submission may be under way.
            root = history.get(mailbox.id)
        if not _controller.error:
            _close_abandoned(root, mailbox, settings)  # Without the lock, since `notify` may call `launch`.
        with alone(mailbox):
            root = history.get(mailbox.id)
            before, entries = root.runs or (root,), _controller.about(root)
            runs = [_as_it_stands(run, mailbox, entries) if run.active else run for run in before]
            changed = [run for run, old in zip(runs, before, strict=True) if run != old]
            history.save([*changed, _sweep(root, runs, mailbox)] if root.runs and changed else changed)
    except OSError as error:
        raise folder_error(error) from None


def _close_abandoned(root: Record, mailbox: Mailbox, settings: Settings) -> None:
    """Ends the runs for which no process of ours will."""
    order = mailbox.order()
    earlier = []
    for other in order.submission.after if root.state == "queued" else ():
        with suppress(LaunchError):  # `launch clean` may have removed it.
            earlier.append(current(other, settings, with_runs=False))
    if error := outcome.skipping(earlier) or overdue(order, time.time()):
        mailbox.end(*(outcome.refused(run, error) for run in _open_runs(root, mailbox)))
        with suppress(LaunchError):
            cluster.scancel(f"--name={job_name(root)}")
    elif _abandoned_runs(root, mailbox):
        _controller.ask(if_older_than=0)  # The last answer may be older than the job.
        entries = _controller.about(root)
        runs = [] if _controller.error else _abandoned_runs(root, mailbox)
        mailbox.end(*(_last_word(mailbox.latest(run.id) or run, mailbox, entries) for run in runs))


def _open_runs(root: Record, mailbox: Mailbox) -> list[Record]:
    names = mailbox.names()
    return [run for run in root.runs or [root] if run.active and f"{run.id}.ended" not in names]


def _abandoned_runs(root: Record, mailbox: Mailbox) -> list[Record]:
    alive = {entry.id for entry in _controller.about(root).values() if not entry.ended}
    # Without an id, its submitter was killed, and the job is known by its name alone.
    return [run for run in _open_runs(root, mailbox) if (run.slurm_id not in alive if run.slurm_id else not alive)]


def _last_word(run: Record, mailbox: Mailbox, entries: dict[str, Entry]) -> Record:
    slurm_id = run.slurm_id or ""
    entry = entries.get(slurm_id) or entries.get(slurm_id.partition("_")[0])  # Waiting tasks end as one.
    if code := mailbox.stop_code(run.id):
        return outcome.stopped(run, code)
    why = f"Slurm gives the job's state as {entry.state}" if entry else "Slurm no longer knows the job"
    if mailbox.crashes.exists() and mailbox.crashes.stat().st_size:
        return outcome.lost(run, f"{why}, and it left no result; {mailbox.crashes} may say why")
    if entry and entry.state in ("CANCELLED", "TIMEOUT"):
        return outcome.stopped(run, Exit.TERMINATED if entry.state == "CANCELLED" else Exit.TIME_LIMIT)
    if run.state == "running":
        return outcome.lost(run, f"{why}, and it left no result: it was killed, or its node went down")
    return outcome.lost(run, f"{why}; it was cancelled as it waited, or nodes do not see {mailbox.state_dir}")


def _as_it_stands(run: Record, mailbox: Mailbox, entries: dict[str, Entry]) -> Record:
    if latest := mailbox.latest(run.id):
        return replace(latest, slurm_id=latest.slurm_id or run.slurm_id)
    entry = entries.get(run.slurm_id or "")
    if entry is None or entry.reason == "None":
        return replace(run, waiting_for="Slurm")
    return replace(run, waiting_for=f"Slurm ({entry.reason})")


def _sweep(root: Record, runs: Sequence[Record], mailbox: Mailbox) -> Record:
    if not any(run.active for run in runs):
        return outcome.sweep_ended(replace(root, stopping=mailbox.stop_code(root.id)), runs)
    if all(run.state == "queued" for run in runs):
        return replace(root, waiting_for=runs[0].waiting_for)
    if not mailbox.order().with_setup or f"{SETUP}.ended" in mailbox.names():  # A log has one writer at a time.
        with closing(mailbox.log(root.id)) as log:
            log.say(outcome.tally(runs), Stream.PROGRESS)
    started = min((run.started_at for run in runs if run.started_at), default=None)
    return replace(root, state="running", waiting_for=None, started_at=started)
