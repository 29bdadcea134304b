"""Looks at the job's folder and the history every few seconds, and repairs what somebody has deleted or replaced."""

from collections.abc import Callable

from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import BackgroundTask
from launcher.backends.local.supervisor.workspace import FolderState
from launcher.runs.record import ATTEMPT_PHASES

_INTERVAL_S, _INTERVAL_WHILE_WAITING_S = 5.0, 12.0
_DELETED = (
    "the job's folder was deleted while it was active; its log is restored, "
    "but its output is gone, and a container that ran then can write no more there"
)


def start_folder_check(context: Context, after_each: Callable[[], None]) -> BackgroundTask[FolderState]:
    """Start the check, which also renews the supervisor's heartbeat, and return its task."""
    recorder = context.recorder

    def begin() -> Callable[[], FolderState]:
        logs = recorder.open_logs()

        def check() -> FolderState:
            for log in logs:
                log.restore()
            return context.workspace.check()

        return check

    def on_checked(found: FolderState) -> None:
        if found.was_deleted:
            recorder.warn(recorder.id, [_DELETED])
        if found.history_is_behind:
            recorder.save_again()
        if not recorder.count(*ATTEMPT_PHASES):  # A hundred jobs may be waiting.
            task.request_later(_INTERVAL_WHILE_WAITING_S)
        after_each()

    task: BackgroundTask[FolderState] = BackgroundTask(
        context.loop, "check the job's folder", begin, on_checked, every=_INTERVAL_S
    )
    task.request()
    return task
