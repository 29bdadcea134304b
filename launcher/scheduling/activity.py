"""What only a running job's supervisor knows, and publishes for all users in the shared folder."""

from typing import Annotated

from msgspec import Meta

from launcher.scheduling.postings import Posting

_Time = Annotated[float, Meta(ge=0, le=2**40)]


class Activity(Posting, frozen=True):
    """How a running job is doing."""

    idle_since: _Time | None = None
    """None while it is at work, or may be."""
    can_give_back: bool = False
    """It goes beyond its share only by torch's cache, which it would empty for a waiting job."""
    crowded_out_by: str | None = None
    """Once it has run out of GPU memory within its share: the container that had taken that memory."""
    can_suspend: bool = False
    """Its supervisor would try to suspend it, and has not been refused that."""


class SuspensionNotice(Posting, frozen=True):
    """Says that a paused container holds no GPU. One that somebody has paused by hand has no such file."""

    since: _Time = 0.0
    reason: str = ""


class Deadline(Posting, frozen=True):
    """When any launcher may kill a preemptible job. A suspension moves that time, and a label cannot change."""

    at: _Time
