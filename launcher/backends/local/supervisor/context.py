"""What the parts of a supervisor share."""

from collections.abc import Callable

from msgspec import Struct

from launcher.backends.local.supervisor.loop import EventLoop
from launcher.backends.local.supervisor.recorder import RunRecorder
from launcher.backends.local.supervisor.workspace import Workspace
from launcher.runs.events import Event
from launcher.scheduling.allocator import Allocator


class Context(Struct, frozen=True):
    """Holds what a supervisor's parts share.

    Use `recorder` and `apply` only on the loop. The methods of `workspace` and `allocator` may block, so call them from
    threads.
    """

    loop: EventLoop
    recorder: RunRecorder
    workspace: Workspace
    allocator: Allocator
    apply: Callable[[str, Event], None]
    """Passes an event for one run to the life cycle."""
