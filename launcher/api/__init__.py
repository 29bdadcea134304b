"""What the commands do, without the printing. `launcher` exports the public part."""

import signal
import socket
from collections.abc import Mapping
from typing import Protocol

from launcher.runs.record import Record
from launcher.runs.submission import Preview, Submission
from launcher.settings import Settings


class Backend(Protocol):
    """Where jobs run. Each writes the run's log, and keeps its record in the history."""

    def submit(self, submission: Submission, secrets: Mapping[str, str]) -> socket.socket | None:
        """Returns once the job has a record, with a link that stirs when the log grows, if there is one.

        `secrets` adds to the caller's environment.
        """

    def preview(self, submission: Submission) -> Preview: ...

    def current(self, run_id: str, settings: Settings, with_runs: bool = True) -> Record:
        """The record, brought up to date."""

    def relink(self, record: Record, settings: Settings) -> socket.socket | None:
        """A new link for a tied job whose link has broken."""

    def cancel(self, record: Record, settings: Settings, number: signal.Signals) -> None:
        """Ask a job, a sweep or one run of it to stop, without waiting for its end."""


def backend(name: str) -> Backend:
    if name == "slurm":
        from launcher import slurm

        return slurm
    from launcher import supervisor

    return supervisor
