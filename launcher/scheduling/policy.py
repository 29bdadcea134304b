"""The scheduling policy, as a pure function. Every waiter computes it from the same tickets, host and ledger.

This file decides whose turn it is; `assignment` decides what a ticket gets when its turn has come.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from launcher.placement.capacity import Occupancy
from launcher.placement.pool import size_of
from launcher.scheduling.assignment import Assignment
from launcher.scheduling.decision import Decision
from launcher.scheduling.tickets import Ticket


def schedule(tickets: Iterable[Ticket], occupancy: Occupancy) -> dict[str, Decision]:
    """Decide on every ticket, and return the decisions by id in the order in which they are served.

    The user who holds least goes first, then that user's highest priority, then the oldest. Capacity is held for the
    first ticket that must wait for launched jobs, and those behind it fill the gaps around that. Preemptible jobs
    share what is left in the same way.
    """
    in_order = sorted(tickets, key=_place_in_own_line)
    ordinary = [ticket for ticket in in_order if ticket.runs and not ticket.is_preemptible]
    assignment = Assignment(ordinary, occupancy)
    decisions = list(_serve(ordinary, assignment, occupancy))
    if preemptible := [ticket for ticket in in_order if ticket.runs and ticket.is_preemptible]:
        decisions += _serve(preemptible, assignment.for_preemptible(preemptible), occupancy)
    decisions += (Decision(ticket, reason=ticket.waiting_for) for ticket in in_order if not ticket.runs)
    return {decision.ticket.id: decision for decision in decisions}


def _place_in_own_line(ticket: Ticket) -> tuple[object, ...]:
    """A latest start holds against older tickets too: those of a sweep, or of a job that is released or resumed."""
    return -ticket.priority, ticket.starts_by is None, ticket.since, not ticket.resumes, ticket.id


def _serve(tickets: Sequence[Ticket], assignment: Assignment, occupancy: Occupancy) -> Iterator[Decision]:
    """Give out one run at a time, and yield each ticket's decision when it is first served."""
    by_user: dict[str, list[Ticket]] = defaultdict(list)
    for ticket in tickets:
        by_user[ticket.user].append(ticket)
    lines = [_Line(own, occupancy) for own in by_user.values()]
    decisions: dict[str, Decision] = {}
    while lines:
        line = min(lines, key=lambda line: line.rank(assignment))
        ticket = line.tickets[0]
        if ticket.id not in decisions:
            yield decisions.setdefault(ticket.id, Decision(ticket))
        decision = decisions[ticket.id]
        is_served = assignment.serve(decision)
        line.note_turn()
        if not is_served or len(decision.placements) + len(decision.awaited) >= ticket.runs:
            line.tickets.popleft()
            lines = [line for line in lines if line.tickets]


class _Line:
    """One user's tickets in their order, and what the one that waits at their front has earned."""

    def __init__(self, tickets: Sequence[Ticket], occupancy: Occupancy) -> None:
        self.tickets = deque(tickets)
        self._front = next((each for each in tickets if each.front_since or each.next_in_line_since), None)
        self._precedence, self._in_gaps = (math.inf, math.inf), 0.0
        if front := self._front:
            since = front.front_since or front.next_in_line_since or 0
            if front.starts_by is not None:
                self._precedence = 0, since
            elif occupancy.at >= since + occupancy.settings.overdue_after:
                self._precedence = 1, since
            later = (each for each in occupancy.reservations if each.user == front.user and each.created >= since)
            own = (each for each in later if each.is_preemptible == front.is_preemptible)
            self._in_gaps = sum(size_of(each.placement, occupancy.host) for each in own)

    def rank(self, assignment: Assignment) -> tuple[float, ...]:
        """Return the sort key: a latest start, a wait that is overdue, fewest GPUs, longest next in line, oldest.

        The jobs that fill the gaps behind a user's own waiting job do not count, or they could starve it. Without the
        time in line, an older sweep would win each time that its last run ends.
        """
        first = self.tickets[0]
        gpus = round(assignment.gpus_of(first) - self._in_gaps, 6)
        return *self._precedence, gpus, first.next_in_line_since or math.inf, first.since

    def note_turn(self) -> None:
        """Note that the first ticket has had a turn. What it has earned holds for one run."""
        if self.tickets[0] is self._front:
            self._precedence, self._in_gaps = (math.inf, math.inf), 0.0
