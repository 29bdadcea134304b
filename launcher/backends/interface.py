"""What the API needs of a back end. Each writes a run's log, and keeps its record in the history."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from launcher.backends.watch import Watch
from launcher.job import Job
from launcher.runs.record import Record, StopReason
from launcher.runs.requests import Request
from launcher.runs.submission import Preview, Submission
from launcher.settings import Settings

if TYPE_CHECKING:
    from launcher.runtime.interface import Process


class Backend(Protocol):
    """A place where jobs run."""

    def with_time_limit(self, job: Job, settings: Settings) -> Job:
        """Return the job with the site's longest time limit if it has none. Raise if it asks for more."""

    def prepare(self, submission: Submission) -> Preview:
        """Return the request that `submit` would make now. This is the dry run: it starts and records nothing."""

    def submit(self, submission: Submission, secrets: Mapping[str, str]) -> Watch:
        """Return once the job has a record, or raise the refusal. `secrets` adds to the caller's environment."""

    def reconcile(self, record: Record, settings: Settings, release_held: bool = False) -> None:
        """Bring a job's stored record into line with what has happened, and see that the job goes on.

        It may start and stop containers. It raises if the record may still be out of date. With `release_held`,
        runs that were held after a long time without a supervisor go on too.
        """

    def cancel(self, record: Record, settings: Settings, reason: StopReason, force: bool = False) -> None:
        """Ask a job, a sweep or one of its runs to stop, without waiting for its end. `force` allows no grace."""

    def change(self, record: Record, settings: Settings, change: Request) -> None:
        """Hold, release, update, suspend or resume a job, a sweep or a run. Return once its record shows that."""

    def watch(self, record: Record, settings: Settings) -> Watch:
        """Return a watch on a job that was submitted earlier."""

    def start_process(self, record: Record, command: Sequence[str], terminal: bool) -> "Process":
        """Start a command in the container of a job or a run. Raise unless that is running."""
