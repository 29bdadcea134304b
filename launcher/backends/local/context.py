"""What the parts of a supervisor share."""

from collections.abc import Callable

from msgspec import Struct

from launcher.backends.local.loop import EventLoop
from launcher.backends.local.recorder import RunRecorder
from launcher.backends.local.workspace import Workspace
from launcher.runs.events import Event
from launcher.scheduling.allocator import Allocator


class Context(Struct, frozen=True):
    """The loop, the records, and the ways to the disk and the host. Only threads may call the last two."""

    loop: EventLoop
    recorder: RunRecorder
    workspace: Workspace
    allocator: Allocator
    apply: Callable[[str, Event], None]
    """Passes an event for one run to the life cycle."""
