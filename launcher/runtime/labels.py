"""A reservation as a container's labels. Launchers of every version read these, so they only ever grow."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

from launcher.placement import Placement, Reservation

FORMAT = 1
PREFIX = "pyg-launch."
MARK = f"{PREFIX}version"

_PODMAN_STATES = {"configured": "created", "initialized": "created", "stopping": "running", "stopped": "exited"}


def container_name(run_id: str, attempt: int) -> str:
    """Make a new name for the container of an attempt."""
    return f"launch-{run_id}-{attempt}-{os.urandom(2).hex()}"


def write(reservation: Reservation, container_name: str) -> dict[str, str]:
    """Return the labels of a reservation."""
    placement = reservation.placement
    values = {
        "version": FORMAT,
        "container": container_name,
        "id": reservation.id,
        "name": reservation.name,
        "user": reservation.user,
        "gpus": ",".join(placement.gpus),
        "gpu-memory-mib": placement.share_mib,
        "cores": ",".join(map(str, placement.cores)),
        "ram-mib": placement.ram_mib,
        "busy-percent": None if placement.busy_percent is None else str(placement.busy_percent),
        "deadline": reservation.deadline and math.ceil(reservation.deadline),
        "timeout-s": reservation.timeout_s and math.ceil(reservation.timeout_s),
        "expected-ms": reservation.expected_s and math.ceil(reservation.expected_s * 1000),
        "give-way-s": None if reservation.give_way_s is None else str(math.ceil(reservation.give_way_s)),
    }
    # Empty ones too: they cover those that an image made by `docker commit` has kept.
    return {PREFIX + key: str(value or "") for key, value in values.items()}


def read(container: Mapping[str, Any]) -> Reservation | None:
    """Read a reservation from an entry of the engine's list. A share that cannot be read counts as the whole card."""

    def text(key: str) -> str:
        return str(container["Labels"].get(PREFIX + key, ""))

    # A container that somebody started from a committed image has our labels, but not their name.
    if "/" + text("container") not in container["Names"]:
        return None
    attempt = re.search(r"-([0-9]{1,6})-[0-9a-f]{4}$", text("container"))
    placement = Placement(
        gpus=read_gpus(container["Labels"]),
        share_mib=_number(text("gpu-memory-mib")),
        cores=tuple(core for core in map(_number, text("cores").split(",")) if core is not None),
        ram_mib=_number(text("ram-mib")) or 0,
        busy_percent=_number(text("busy-percent")),
    )
    return Reservation(
        id=text("id"),
        name=text("name"),
        user=text("user"),
        placement=placement,
        container=container["Id"],
        state=_PODMAN_STATES.get(container["State"], container["State"]),
        created=container["Created"],
        deadline=_number(text("deadline")),
        attempt=int(attempt[1]) if attempt else 1,
        expected_s=(_number(text("expected-ms")) or 0) / 1000 or None,
        give_way_s=_number(text("give-way-s")),
        timeout_s=_number(text("timeout-s")),
    )


def read_gpus(labels: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the UUIDs of the cards that a container's labels reserve."""
    return tuple(filter(None, str(labels.get(f"{PREFIX}gpus", "")).split(",")))


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None
