"""Keeps a job's ticket valid and its wake FIFO in place, and offers to watch the host while the job waits."""

from collections.abc import Callable
from functools import partial

from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import BackgroundTask
from launcher.scheduling.queue_dir import TICKET_HEARTBEAT_S
from launcher.scheduling.watcher import Watcher


class QueuePresence:
    """The job's files in the shared folder. `on_wake` is called when another process writes to the FIFO.

    `on_unwatched` is called when nobody would: the files have been cleaned away, or no waiter watches the host.
    """

    def __init__(
        self, context: Context, watcher: Watcher, on_wake: Callable[[], None], on_unwatched: Callable[[], None]
    ) -> None:
        self._context = context
        self._watcher = watcher
        self._on_wake = on_wake
        self.may_have_ticket = True  # An earlier supervisor may have left one.
        self.is_listening = False
        BackgroundTask(
            context.loop,
            "renew the ticket",
            lambda: self._renew,
            lambda is_watched: None if is_watched else on_unwatched(),
            every=TICKET_HEARTBEAT_S,
        ).request()

    def set_waiting(self, can_watch: bool) -> None:
        """Note that the job waits. One that cannot see the GPUs cannot watch them for others."""
        self.may_have_ticket = True
        self._watcher.set_enabled(can_watch)

    def set_withdrawn(self) -> None:
        """Note that the job has no ticket."""
        self.may_have_ticket = False
        self._watcher.set_enabled(False)

    def _renew(self) -> bool:
        """In a thread: renew the ticket, and make the FIFO if it is missing. Tell whether we would be woken."""
        queue_dir = self._context.allocator.queue_dir
        is_intact = queue_dir.heartbeat()
        if not is_intact or not self.is_listening:
            wake = partial(self._context.loop.post, self._on_wake)
            self.is_listening = queue_dir.listen(self._context.recorder.id, wake)
        return not self.may_have_ticket or (is_intact and queue_dir.is_watched())
