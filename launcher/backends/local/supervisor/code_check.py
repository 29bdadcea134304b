"""Warns of runs whose code was edited while they waited."""

from collections.abc import Callable
from functools import partial

from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import BackgroundTask
from launcher.plan import code
from launcher.runs.submission import at_revision

_STARTED_AT_ONCE_S = 0.5


class CodeCheck:
    """Asks git about the code when runs start. A start does not wait for the answer."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiting: list[str] = []
        self._being_checked: list[str] = []
        self._task = BackgroundTask(context.loop, "check the code for edits", self._begin, self._on_revision)

    @property
    def is_busy(self) -> bool:
        """Whether an answer is still to come."""
        return self._task.is_busy

    def check(self, run_id: str, has_waited: bool) -> None:
        """Check the code of a run that is starting, unless it has a snapshot or had no time to change."""
        run = self._context.recorder[run_id]
        is_at_once = not has_waited and self._context.loop.clock.time() < run.submitted_at + _STARTED_AT_ONCE_S
        if not run.job.snapshot and not is_at_once:
            self._waiting.append(run_id)
            self._task.request()

    def _begin(self) -> Callable[[], code.Revision]:
        self._being_checked, self._waiting = self._waiting, []
        return partial(self._context.workspace.revision, self._context.recorder.root.job)

    def _on_revision(self, revision: code.Revision) -> None:
        recorder = self._context.recorder
        if recorder.root.recovery and revision.differs_from(recorder.root.recovery.revision):
            for run_id in self._being_checked:
                recorder.put(at_revision(recorder[run_id], revision))
                recorder.warn(run_id, [code.CHANGED])
