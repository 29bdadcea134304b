"""Keeps the history true, from what the allocation has left in the spool folder and what the controller knows."""

import math
import time
from collections.abc import Sequence
from contextlib import closing

from launcher.backends.slurm import cluster
from launcher.backends.slurm.cluster import QueueEntry
from launcher.backends.slurm.spool import SETUP, SpoolDir, job_name
from launcher.errors import LaunchError, folder_error, suppress_and_log
from launcher.results.reader import with_metrics
from launcher.runs.events import Event, Failed, Lost, Released, RunsChanged, StopRequested
from launcher.runs.log import Stream
from launcher.runs.record import Phase, Record, StopReason, count_states
from launcher.runs.requests import HELD_BY_USER
from launcher.runs.store import History
from launcher.runs.submission import skip_error
from launcher.runs.transitions import advance
from launcher.settings import Settings
from launcher.values import replace

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 15.0
_ENDED_BY_SLURM = {"CANCELLED": StopReason.CANCELLED, "TIMEOUT": StopReason.TIME_LIMIT}


class _Controller:
    """Asks Slurm about all the caller's jobs at once, ever less often. Starts and ends show in the spool without it."""

    def __init__(self) -> None:
        self.error: LaunchError | None = None
        self.asked_at = -math.inf
        self._entries: list[QueueEntry] = []
        self._pause = _FIRST_PAUSE_S

    def ask(self, if_older_than: float = math.inf) -> None:
        if time.monotonic() >= self.asked_at + min(self._pause, if_older_than):
            try:
                self._entries, self.error = cluster.own_jobs(), None
            except LaunchError as error:
                self.error = error
            self.asked_at, self._pause = time.monotonic(), min(1.3 * self._pause, _LONGEST_PAUSE_S)

    def about(self, root: Record) -> dict[str, QueueEntry]:
        name = job_name(root)
        return {entry.id: entry for entry in self._entries if entry.name == name}


class Tracker:
    """Follows the caller's Slurm jobs."""

    def __init__(self) -> None:
        self._controller = _Controller()
        self._merged: dict[str, object] = {}
        """By job: the state of the spool and the controller that the history has already."""

    def reconcile(self, record: Record, settings: Settings, ask_now: bool = False) -> None:
        """Update the history for a job. Raise, after doing what can be done, if the controller does not answer."""
        if not record.active:
            return
        spool = SpoolDir(settings.state_dir, record.root)
        self._controller.ask(0 if ask_now else _FIRST_PAUSE_S if spool.stop_requests(record.id) else math.inf)
        if self._merged.get(spool.id) != (stamp := (spool.stamp(), self._controller.asked_at)):
            self._update(spool, settings)
            self._merged[spool.id] = stamp
        if self._controller.error and History(settings.state_dir).get(record.id, with_runs=False).active:
            raise self._controller.error

    def current(self, run_id: str, settings: Settings) -> Record:
        """Return a record without its runs, as up to date as it can be."""
        history = History(settings.state_dir)
        record = history.get(run_id, with_runs=False)
        with suppress_and_log(f"bring {run_id} up to date", LaunchError):
            self.reconcile(record, settings)
        return history.get(run_id, with_runs=False)

    def _update(self, spool: SpoolDir, settings: Settings) -> None:
        history = History(settings.state_dir)
        if not spool.path.exists():
            root = history.get(spool.id)
            runs = [advance(run, Lost(f"{spool.path} is gone")) for run in root.runs_or_self]
            history.save([*runs, advance(root, RunsChanged(runs))] if root.runs else runs)
            return
        try:
            with spool.history_lock():  # Its submission may be under way.
                root = history.get(spool.id)
            if not self._controller.error:  # Without the lock, since `notify` may call `launch`.
                self._end_runs_without_process(root, spool, settings)
            with spool.history_lock():
                root = history.get(spool.id)
                before, entries = root.runs_or_self, self._controller.about(root)
                # The last run's end moves the files of all, which their records then show.
                is_over = root.active and not _open_runs(root, spool)
                runs = [_current_record(run, spool, entries) if run.active or is_over else run for run in before]
                changed = [run for run, old in zip(runs, before, strict=True) if run != old]
                history.save([*changed, _sweep_of(root, runs, spool)] if root.runs and changed else changed)
        except OSError as error:
            raise folder_error(error) from None

    def _end_runs_without_process(self, root: Record, spool: SpoolDir, settings: Settings) -> None:
        """End the runs that no process of ours will end."""
        batch_job = spool.batch_job()
        earlier = []
        for other in batch_job.submission.after if root.state == "queued" else ():
            with suppress_and_log(f"look up {other}, which `launch clean` may have removed", LaunchError):
                earlier.append(self.current(other, settings))
        if error := skip_error(earlier) or batch_job.wait_error():
            spool.end(*(advance(run, Failed(error)) for run in _open_runs(root, spool)))
            with suppress_and_log("take the job out of Slurm's queue", LaunchError):
                cluster.scancel(f"--name={job_name(root)}")
        elif self._runs_without_process(root, spool):
            self._controller.ask(if_older_than=0)  # The last answer may be older than the job.
            entries = self._controller.about(root)
            runs = [] if self._controller.error else self._runs_without_process(root, spool)
            latest = (with_metrics(spool.latest(run.id) or run) for run in runs)
            spool.end(*(advance(run, *_why_no_result(run, spool, entries)) for run in latest))

    def _runs_without_process(self, root: Record, spool: SpoolDir) -> list[Record]:
        alive = {entry.id for entry in self._controller.about(root).values() if not entry.ended}
        # Without an id, its submitter was killed, and the job is known by its name alone.
        return [run for run in _open_runs(root, spool) if (run.slurm_id not in alive if run.slurm_id else not alive)]


def _open_runs(root: Record, spool: SpoolDir) -> list[Record]:
    names = spool.names()
    return [run for run in root.runs_or_self if run.active and f"{run.id}.ended" not in names]


def _why_no_result(run: Record, spool: SpoolDir, entries: dict[str, QueueEntry]) -> list[Event]:
    """Return the events that end a run whose Slurm job is over and has left no result."""
    slurm_id = run.slurm_id or ""
    entry = entries.get(slurm_id) or entries.get(slurm_id.partition("_")[0])  # Waiting tasks end as one.
    why = f"Slurm gives the job's state as {entry.state}" if entry else "Slurm no longer knows the job"
    if stop := spool.stop_requests(run.id):
        return [*stop, Lost(why)]
    if spool.batch_log.exists() and spool.batch_log.stat().st_size:
        return [Lost(f"{why}, and it left no result; {spool.batch_log} may say why")]
    if entry and entry.state in _ENDED_BY_SLURM:
        return [StopRequested(_ENDED_BY_SLURM[entry.state], at=0.0), Lost(why)]
    if f"{run.id}.running" in spool.names():
        return [Lost(f"{why}, and it left no result: it was killed, or its node went down")]
    return [Lost(f"{why}; it was cancelled as it waited, or nodes do not see {spool.state_dir}")]


def _current_record(run: Record, spool: SpoolDir, entries: dict[str, QueueEntry]) -> Record:
    if latest := spool.latest(run.id):
        return replace(latest, slurm_id=latest.slurm_id or run.slurm_id)
    entry = entries.get(run.slurm_id or "")
    if entry and entry.is_held:
        return advance(run, HELD_BY_USER)
    if entry and run.phase is Phase.HELD:
        run = advance(run, Released())
    if entry is None and run.phase is Phase.HELD:  # The controller does not answer.
        return run
    return replace(run, waiting_for=f"Slurm ({entry.reason})" if entry and entry.reason != "None" else "Slurm")


def _sweep_of(root: Record, runs: Sequence[Record], spool: SpoolDir) -> Record:
    sweep = advance(root, *spool.stop_requests(root.id), RunsChanged(runs))
    if not sweep.active:
        return replace(sweep, warnings=tuple(dict.fromkeys(each for run in (sweep, *runs) for each in run.warnings)))
    if sweep.phase is Phase.QUEUED:
        return replace(sweep, waiting_for=next(run.waiting_for for run in runs if run.phase is Phase.QUEUED))
    is_set_up = not spool.batch_job().with_setup or f"{SETUP}.ended" in spool.names()
    if is_set_up:  # A log has one writer at a time.
        with closing(spool.log(root.id)) as log:
            log.say(count_states(runs), Stream.PROGRESS)
    return sweep
