"""Where a run's turn becomes a reservation."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from launcher.engine import Engine, ledger
from launcher.host import Host
from launcher.host.nvml import Driver
from launcher.placement import Placement
from launcher.placement.capacity import Occupancy
from launcher.placement.pool import with_exclusions
from launcher.scheduling.policy import Decision, Ticket, schedule
from launcher.scheduling.queue_dir import QueueDir
from launcher.settings import Settings
from launcher.settings.site import Site


@dataclass(frozen=True)
class Allocation:
    container: str
    placement: Placement
    host: Host


class Allocator:
    def __init__(self, engine: Engine, driver: Driver | None, board: QueueDir, settings: Settings) -> None:
        self.engine = engine
        self.driver = driver
        self.board = board
        self._site = Site(settings)

    @property
    def settings(self) -> Settings:
        return self._site.now()

    def snapshot(self) -> Occupancy:
        # The ledger first: a job that ends between the two reads then counts once too often, never once too few.
        reservations = ledger.reservations(self.engine)
        settings = self.settings
        host = with_exclusions(self.driver.read(), settings) if self.driver else Host()
        return Occupancy(host, reservations, self.engine.cpus, self.engine.ram_mib, settings)

    def turn(self, ticket: Ticket) -> tuple[Decision, Occupancy]:
        """Where a ticket stands, whether it is posted or not."""
        others = [other for other in self.board.tickets() if other.id != ticket.id]
        occupancy = self.snapshot()
        return schedule([*others, ticket], occupancy)[ticket.id], occupancy

    def reserve(self, ticket: Ticket, create: Callable[[Placement], str]) -> Allocation | Decision:
        """A created container for the ticket's next run, or else its turn, which says why not."""
        pause = 0.05
        while True:
            with self.board.placing():
                turn, occupancy = self.turn(ticket)
                if not turn.placements:
                    return turn
                placement = turn.placements[0]
                container = create(placement)
                # Still under the lock, so that nobody counts both the container and the ticket.
                if ticket.runs == 1:
                    self.board.withdraw(ticket.id)
                else:
                    self.board.post(replace(ticket, runs=ticket.runs - 1))
            # Launchers may share the engine but not the lock. Of two that collide, at least one sees the other
            # here. Age cannot settle it: containers do not appear in the order of their creation.
            others = [each for each in ledger.reservations(self.engine) if each.container != container]
            if replace(occupancy, reservations=others).now().admits(placement):
                return Allocation(container, placement, occupancy.host)
            ledger.remove(self.engine, container)
            self.board.post(ticket)
            time.sleep(random.uniform(0, pause))
            pause = min(2 * pause, 2.0)
