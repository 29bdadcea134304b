"""A ticket as a file. Launchers of every version read these, so a key is never renamed and a new one is optional."""

import json
from functools import lru_cache

import msgspec

from launcher.job import MAX_RUNS
from launcher.scheduling.model import Ticket

_STORED_AS = {"next_in_line_since": "earmarked_at"}
"""Other versions use this name."""
_LARGEST_NUMBER = 2**40
"""Beyond any size in MiB and any Unix time, and small enough for the policy's arithmetic."""


def encode(ticket: Ticket) -> bytes:
    """Return the text of a ticket's file."""
    return json.dumps({_STORED_AS.get(key, key): value for key, value in msgspec.to_builtins(ticket).items()}).encode()


@lru_cache(maxsize=1024)  # The watcher reads the same tickets again and again.
def decode(data: bytes) -> Ticket:
    """Read a ticket that another user has written. Raises ValueError unless every value is possible."""
    try:
        document = json.loads(data)
        document |= {field: document.get(key) for field, key in _STORED_AS.items()}
        ticket = msgspec.convert(document, Ticket)
    except (RecursionError, OverflowError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from error
    demand = ticket.demand
    sizes = (demand.count, demand.cpus, demand.ram_mib, demand.share_mib or 0, demand.busy_percent or 0)
    times = (ticket.since, ticket.next_in_line_since, ticket.front_since, ticket.starts_by)
    durations = (ticket.limit_s, ticket.expected_s, ticket.give_way_s)
    if not all(0 <= (n or 0) <= _LARGEST_NUMBER for n in (*sizes, *times, *durations)):
        raise ValueError("a size or a time is out of range")
    counts = (ticket.runs, ticket.backlog)
    if not (min(counts) >= 0 and 0 < max(counts) <= MAX_RUNS) or abs(ticket.priority) > _LARGEST_NUMBER:
        raise ValueError("its number of runs or its priority is out of range")
    if len(set(demand.pool)) < len(demand.pool):
        raise ValueError("it names a GPU twice")
    return ticket
