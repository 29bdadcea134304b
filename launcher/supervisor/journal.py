"""The records and logs of one job or sweep, kept true even on a full disk."""

import fcntl
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from launcher.errors import LaunchError
from launcher.runs import outcome
from launcher.runs.log import LogWriter, Stream
from launcher.runs.paths import RunFolder, give_space_back
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.settings import Settings


class Journal:
    def __init__(self, record: Record, settings: Settings, lock: int, on_write: Callable[[], None]) -> None:
        self.id = record.id
        self.is_sweep = record.runs is not None
        self.run_ids = [run.id for run in record.runs or [record]]
        self.history = History(settings.state_dir)
        self.log = LogWriter(RunFolder(settings.state_dir, record.id).log, on_write)
        self._state_dir = settings.state_dir
        self._lock = lock
        self._records = {each.id: each for each in (record, *(record.runs or ()))}
        self._unsaved = dict.fromkeys(self._records)
        self._logs = {record.id: self.log}

    def __getitem__(self, run_id: str) -> Record:
        return self._records[run_id]

    @property
    def root(self) -> Record:
        return self._records[self.id]

    @property
    def runs(self) -> list[Record]:
        return [self._records[run_id] for run_id in self.run_ids]

    @property
    def whole(self) -> Record:
        return replace(self.root, runs=tuple(self.runs)) if self.is_sweep else self.root

    def put(self, record: Record) -> None:
        self._records[record.id] = record
        self._unsaved[record.id] = None
        if not record.active and record.id != self.id and record.id in self._logs:
            self._logs.pop(record.id).close()

    def log_of(self, run_id: str) -> LogWriter:
        if run_id not in self._logs:
            self._logs[run_id] = LogWriter(RunFolder(self._state_dir, run_id).log)
        return self._logs[run_id]

    def warn(self, run_id: str, warnings: Iterable[str]) -> None:
        """Each is said once. A sweep's viewer sees those of its runs too."""
        for warning in warnings:
            for each in {run_id, self.id}:
                if warning not in self[each].warnings:
                    self.log_of(each).say(warning, Stream.WARNING)
                    self.put(replace(self[each], warnings=(*self[each].warnings, warning)))

    def save(self) -> None:
        """Raises if the store cannot be written; what is unsaved is then kept for the next call."""
        if not self._unsaved:
            return
        try:
            self.history.save(self[run_id] for run_id in self._unsaved)
        except LaunchError:
            give_space_back(self._lock)
            self.history.save(self[run_id] for run_id in self._unsaved)
        self._unsaved.clear()
        if self.is_sweep:
            self.log.say(outcome.tally(self.runs), Stream.PROGRESS)

    def try_to_save(self) -> bool:
        try:
            self.save()
        except LaunchError:
            return False
        return True

    def release(self) -> None:
        """Give up being the supervisor."""
        give_space_back(self._lock)
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def insist_on_saving(self) -> None:
        """Until then the exited containers stay, since they hold the exit codes. They reserve nothing."""
        while not self.try_to_save():
            time.sleep(1)
