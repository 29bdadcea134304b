"""Reserves GPUs for a run by creating its container under the host-wide lock.

The engine is the ledger: a reservation is a labelled container, and ends when that does.
"""

import random
from collections.abc import Callable, Sequence

from msgspec import Struct

from launcher.errors import Exit, LaunchError, TransientError, logger, suppress_and_log
from launcher.host import Host
from launcher.host.gpu_reader import GpuReader
from launcher.placement import Placement, Reservation
from launcher.placement.capacity import Occupancy
from launcher.placement.pool import with_exclusions
from launcher.runtime.docker import Runtime
from launcher.scheduling.decision import Decision
from launcher.scheduling.policy import schedule
from launcher.scheduling.postings import Deadline
from launcher.scheduling.queue_dir import QueueDir
from launcher.scheduling.shared_folder import EngineAccess
from launcher.scheduling.tickets import Ticket
from launcher.settings import Settings
from launcher.settings.site import Site
from launcher.timing import Clock
from launcher.values import replace

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0
STALE_AFTER_S = 30.0
"""A container that has not been started for so long has lost its launcher."""


class Allocation(Struct, frozen=True):
    """A container that has been created for a run and not yet started, with what it reserves."""

    container: str
    placement: Placement
    host: Host
    """The host just before."""
    settings: Settings


class Allocator:
    """Reads the host, the ledger and the queue, and turns a ticket into a reservation. Its methods block."""

    def __init__(
        self, runtime: Runtime, gpus: GpuReader | None, queue_dir: QueueDir, settings: Settings, clock: Clock
    ) -> None:
        self.runtime = runtime
        self.gpus = gpus
        self.queue_dir = queue_dir
        self._site = Site(settings)
        self.clock = clock

    @classmethod
    def on(cls, runtime: Runtime, gpus: GpuReader | None, settings: Settings) -> "Allocator":
        """Make the allocator for this host's shared folder."""
        return cls(runtime, gpus, open_queue_dir(runtime, settings), settings, Clock())

    def settings(self) -> Settings:
        """Return the settings with the site's current rules."""
        return self._site.now()

    def snapshot(self) -> Occupancy:
        """Read the ledger and the host, and change neither."""
        return self._occupancy(self.runtime.reservations())

    def occupancy_of(self, host: Host, reservations: Sequence[Reservation]) -> Occupancy:
        """Put a host and a ledger together, under the site's current rules."""
        settings, info = self.settings(), self.runtime.info
        host, reservations = with_exclusions(host, settings), self._as_they_count(reservations)
        return Occupancy(host, reservations, info.cpus, info.ram_mib, settings, self.clock.time(), cores=info.cores)

    def reconcile(self) -> Occupancy:
        """End the reservations that have expired, and return a snapshot without them."""
        found, deadlines, now = self.runtime.reservations(), self.queue_dir.deadlines.read(), self.clock.time()
        left = [each for each in found if not _end_if_expired(self.runtime, each, deadlines.get(each.container), now)]
        return self._occupancy(left)

    def decide(self, ticket: Ticket, occupancy: Occupancy) -> Decision:
        """Apply the policy to a ticket, posted or not, among the others."""
        others = [other for other in self.queue_dir.tickets() if other.id != ticket.id]
        return schedule([*others, ticket], occupancy)[ticket.id]

    def reserve(
        self, ticket: Ticket, create: Callable[[Placement, Occupancy], str], undo: Callable[[str], None] | None = None
    ) -> Allocation | tuple[Decision, Occupancy]:
        """Have `create` make the container for the ticket's next run, or return why that run must wait.

        `undo` ends that reservation again after a collision. By default it removes the container.
        """
        pause, undo = _FIRST_PAUSE_S, undo or self.runtime.remove
        while True:
            with self.queue_dir.placing():
                occupancy = self.reconcile()
                decision = self.decide(ticket, occupancy)
                if not decision.placements:
                    return decision, occupancy
                placement = decision.placements[0]
                container = create(placement, occupancy)
                # Still under the lock, so that nobody counts both the container and the ticket.
                if ticket.runs == 1:
                    self.queue_dir.withdraw(ticket.id)
                else:
                    rest = replace(ticket, runs=ticket.runs - 1, backlog=max(ticket.backlog - 1, 0))
                    self.queue_dir.post(rest.with_standing_of(None))
            # Launchers may share the engine but not the lock. Of two that collide, at least one sees the other
            # here. Age cannot settle it: containers do not appear in the order of their creation.
            others = self._others_than(container, undo)
            if replace(occupancy, reservations=others).now().admits(placement):
                return Allocation(container, placement, occupancy.host, occupancy.settings)
            logger.info("another launcher took the same GPUs at the same time; trying again")
            undo(container)
            self.queue_dir.post(ticket)
            self.clock.sleep(random.uniform(0, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    def _others_than(self, container: str, undo: Callable[[str], None]) -> Sequence[Reservation]:
        """List the reservations beside a new one. If that fails, undo it, or it would idle its cards."""
        try:
            return self._as_they_count([each for each in self.runtime.reservations() if each.container != container])
        except LaunchError:
            with suppress_and_log("undo a reservation that cannot be verified", LaunchError):
                undo(container)
            raise

    def _as_they_count(self, reservations: Sequence[Reservation]) -> Sequence[Reservation]:
        """A container that is paused and published as suspended holds no GPU. So unpausing it is a new reservation."""
        if all(each.state != "paused" for each in reservations):
            return reservations
        suspended = self.queue_dir.suspended.read()
        return [r.suspended() if r.state == "paused" and r.container in suspended else r for r in reservations]

    def _occupancy(self, reservations: list[Reservation]) -> Occupancy:
        # The ledger was read first: a job that ends between the two reads counts once too often, never once too few.
        occupancy = self.occupancy_of(self.gpus.read() if self.gpus else Host(), reservations)
        if not (after := occupancy.settings.suspend_idle_after):
            return occupancy
        running = {each.container for each in reservations if each.state == "running"}
        able = (each for each in self.queue_dir.activity.read().values() if each.can_suspend and each.idle_since)
        idle = {each.container for each in able if occupancy.at >= (each.idle_since or 0) + after}
        return replace(occupancy, idle=frozenset(idle & running))


def open_queue_dir(runtime: Runtime, settings: Settings) -> QueueDir:
    """Open the shared folder, in which the users of that engine count."""
    return QueueDir(settings.host_dir, EngineAccess(runtime.info.socket_path))


def busy_error(decision: Decision, occupancy: Occupancy, waited: str) -> LaunchError:
    """Build the error for a job that gives up waiting. `waited` is as in `now` or `within 5m`."""
    demand = decision.ticket.demand
    lines = [f"cannot get {demand} {waited}: {decision.reason}", *occupancy.describe(demand.pool)]
    return LaunchError(Exit.BUSY, "busy", "\n".join(lines), "Try later, or allow more time with --wait.")


def _end_if_expired(runtime: Runtime, reservation: Reservation, published: Deadline | None, now: float) -> bool:
    """Remove a stale container or kill one past its deadline, whoever owns it, and tell whether it has ended."""
    deadline = reservation.deadline
    if published and reservation.is_preemptible and reservation.state == "running":
        deadline = published.at
    try:
        if reservation.state == "created":
            if now > reservation.created + STALE_AFTER_S and runtime.remove_unstarted(reservation.container):
                logger.info("removed the container of %s, which was never started", reservation)
                return True
        elif deadline and now > deadline:
            # The label was written before the start, which may have been slow.
            delay = (runtime.started_at(reservation.container) or now) - reservation.created
            if now > deadline + delay:
                runtime.container(reservation.container).stop(grace=0)
                logger.info("killed the container of %s, which was past its deadline", reservation)
                return True
    except TransientError:
        raise
    except LaunchError as error:
        logger.info("cannot end the expired reservation of %s: %s", reservation, error)
    return False
