"""Works out when a job gives up under `--wait`. It follows from the records, so it counts without a supervisor too."""

from collections.abc import Sequence

from msgspec import Struct

from launcher.errors import Exit, LaunchError
from launcher.runs.record import ATTEMPT_PHASES, Phase, Record
from launcher.units import format_duration

_LEAST_ONCE_BEGUN_S = 3600.0
"""--wait is about the first start. Work that has begun is not given up so lightly."""


class WaitLimit(Struct, frozen=True):
    """How long a job's runs may wait, and when that time is up."""

    seconds: float
    ends_at: float

    @property
    def waited(self) -> str:
        """The limit in words: `within 5m`, or `now`."""
        return f"within {format_duration(self.seconds)}" if self.seconds else "now"

    def error(self, waiting_for: str | None) -> LaunchError:
        """Build the error for a job that was not even in the queue when its time was up."""
        why = f"it waited for {waiting_for}" if waiting_for else "it had no supervisor"
        hint = "Launch it again, or allow more time with --wait."
        return LaunchError(Exit.BUSY, "busy", f"the job did not start {self.waited}: {why}", hint)


def wait_limit(root: Record, runs: Sequence[Record]) -> WaitLimit | None:
    """Return the limit that holds now. There is none while one of the job's runs is under way."""
    seconds = root.recovery.wait if root.recovery else None
    phases = set() if seconds is None else {run.phase for run in runs}
    if seconds is None or phases & set(ATTEMPT_PHASES) or not phases & {Phase.QUEUED, Phase.HELD}:
        return None
    if ends := [run.attempt_results[-1].finished_at for run in runs if run.attempt_results]:
        seconds = max(seconds, _LEAST_ONCE_BEGUN_S)
        return WaitLimit(seconds, max(ends) + seconds)
    queued_at = next((run.queued_at for run in runs if run.queued_at), None)
    return WaitLimit(seconds, queued_at + seconds) if queued_at else None
