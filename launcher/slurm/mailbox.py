"""The files through which the login node and the allocation talk. SQLite cannot be shared that way."""

import json
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from launcher.errors import Exit, LaunchError
from launcher.plan.code import Revision
from launcher.runs import outcome
from launcher.runs.log import LogWriter, Stream
from launcher.runs.notify import notify
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runs.submission import Submission

T = TypeVar("T")
Runtime = Literal["pyxis", "apptainer"]

SETUP = "setup"


@dataclass(frozen=True)
class Order:
    submission: Submission
    record: Record
    """As it was submitted; a sweep's without its runs."""
    revision: Revision
    runtime: Runtime
    with_setup: bool
    """A job without GPUs goes first, to convert the image and see to `prepare`."""

    @property
    def mailbox(self) -> "Mailbox":
        return Mailbox(self.submission.settings.state_dir, self.record.id)

    @property
    def run_ids(self) -> list[str]:
        return [f"{self.record.id}-{number}" for number in self.submission.runs] or [self.record.id]

    def runs(self, *numbers: int) -> tuple[Record, ...]:
        """Fresh records: those runs of a sweep or all of them, or the job itself."""
        numbers = numbers or self.submission.runs
        return (outcome.with_runs(self.record, numbers).runs or ()) if numbers else (self.record,)


def job_name(record: Record) -> str:
    """Of all its Slurm jobs. Unlike Slurm's own ids, it is known beforehand and never used again."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', record.job.name)[:40]}.{record.root}"


@dataclass(frozen=True)
class Mailbox:
    """Of one job or sweep. It holds `order`, and for each run `ID.running`, `ID.stop` and `ID.ended`."""

    state_dir: str
    id: str

    @property
    def path(self) -> Path:
        return RunFolder(self.state_dir, self.id).path / "slurm"

    @property
    def crashes(self) -> Path:
        return self.path / "batch.log"

    def command(self, role: str) -> list[str]:
        return [sys.executable, "-m", "launcher.slurm", role, self.state_dir, self.id]

    def log(self, run_id: str) -> LogWriter:
        return LogWriter(RunFolder(self.state_dir, run_id).log)

    def names(self) -> frozenset[str]:
        """Listing the folder also makes NFS look again for files that it has just found missing."""
        try:
            return frozenset(os.listdir(self.path))
        except FileNotFoundError:
            return frozenset()

    def put(self, name: str, value: object, once: bool = False) -> bool:
        """Whole or not at all. With `once`, the first writer wins, and the others get False."""
        draft = self.path / f".draft-{os.urandom(4).hex()}"
        try:
            draft.write_text(json.dumps(msgspec.to_builtins(value)))
            (os.link if once else os.replace)(draft, self.path / name)
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        return True

    def get(self, name: str, kind: type[T]) -> T | None:
        try:
            return msgspec.convert(json.loads((self.path / name).read_bytes()), kind)
        except FileNotFoundError:
            return None

    def order(self) -> Order:
        if order := self.get("order", Order):
            return order
        message = f"{self.path} is gone"
        raise LaunchError(Exit.NO_RESULT, "lost", message, "LAUNCH_STATE_DIR must be a folder that all nodes see.")

    def latest(self, run_id: str) -> Record | None:
        return self.get(f"{run_id}.ended", Record) or self.get(f"{run_id}.running", Record)

    def stop_code(self, run_id: str) -> int | None:
        return self.get(f"{run_id}.stop", int) or self.get(f"{self.id}.stop", int)

    def end(self, *runs: Record) -> None:
        """Whoever ends a sweep's last run ends the sweep, and whoever ends the whole calls `notify`."""
        first = [run for run in runs if self.put(f"{run.id}.ended", run, once=True)]
        whole = next((run for run in first if run.sweep is None), None) or self._end_sweep()
        if whole and (problem := notify(whole)):
            self.log(self.id).say(problem, Stream.WARNING)

    def _end_sweep(self) -> Record | None:
        order, names = self.order(), self.names()
        if not order.submission.runs or any(f"{run_id}.ended" not in names for run_id in order.run_ids):
            return None
        runs = tuple(filter(None, map(self.latest, order.run_ids)))
        sweep = outcome.sweep_ended(replace(order.record, stopping=self.stop_code(self.id)), runs)
        sweep = replace(sweep, slurm_id=(runs[0].slurm_id or "").partition("_")[0] or None)
        return replace(sweep, runs=runs) if self.put(f"{self.id}.ended", sweep, once=True) else None
