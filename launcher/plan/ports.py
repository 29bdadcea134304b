"""Chooses the host's ports for a job's `ports`, and says how to reach them."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host.identity import caller
from launcher.job import Job, Port


def choose_ports(job: Job, keep_numbers: bool = True) -> tuple[Port, ...]:
    """Give each port a number of the host: the one that the job names, else its own if that is free, else any."""
    if job.network == "host":
        return tuple(Port(port.container, port.container) for port in job.ports)
    named, chosen = {port.host for port in job.ports}, []
    with ExitStack() as held:  # So that no number is chosen twice.
        for port in job.ports:
            probe = None
            if port.host or (keep_numbers and port.container not in named):
                probe = bind(port.host or port.container)
            probe = probe or (None if port.host else bind(0))
            number = held.enter_context(probe).getsockname()[1] if probe else port.host
            chosen.append(Port(port.container, number))
    return tuple(chosen)


def check_ports(job: Job) -> None:
    """Raise if a port that the job names is taken now. Those below 1024 only the engine can try."""
    for number in (port.host for port in job.ports if port.host and port.host >= 1024):
        if (probe := bind(number)) is None:
            hint = "Write only the container's port, like `ports: [6006]`, to get a free one on the host."
            raise LaunchError(Exit.UNAVAILABLE, "port_in_use", f"port {number} of 127.0.0.1 is taken", hint)
        probe.close()


def bind(number: int) -> socket.socket | None:
    """Return a socket that holds a port of 127.0.0.1, or None if it is taken. 0 stands for any."""
    with suppress_and_log(f"use port {number}", OSError):
        return socket.create_server(("127.0.0.1", number))
    return None


def describe_ports(ports: Sequence[Port]) -> Iterator[str]:
    """Yield a line for each port, and one with the tunnel for them all."""
    yield from (f"port {port.container} is at http://127.0.0.1:{port.host}" for port in ports)
    if ports:
        yield f"from another machine, first: {tunnel([port.host or port.container for port in ports])}"


def tunnel(numbers: Sequence[int]) -> str:
    """Return the ssh command that brings ports of this host's 127.0.0.1 to another machine."""
    forwards = " ".join(f"-L {number}:127.0.0.1:{number}" for number in numbers)
    return f"ssh -N {forwards} {caller()}@{os.uname().nodename}"
