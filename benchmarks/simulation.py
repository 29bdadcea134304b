"""The real `schedule` on a clock of its own: what the policy alone costs, and on more mixes than can be run."""

import heapq
from collections.abc import Sequence

from benchmarks.stage import FREE_MIB
from launcher.host import Gpu, Host
from launcher.placement import Demand, Reservation
from launcher.placement.capacity import Occupancy
from launcher.scheduling.policy import schedule
from launcher.scheduling.tickets import Ticket
from launcher.settings import Settings

_HOST = Host(gpus=tuple(Gpu(n, f"GPU-{n}", "A100", None, FREE_MIB, FREE_MIB, 0) for n in range(4)))
_POOL = tuple(gpu.uuid for gpu in _HOST.gpus)


def makespan(jobs: Sequence[tuple[int, float]], knows_durations: bool) -> float:
    """For jobs of so many MiB and seconds, all queued in that order, with no time lost between them."""
    waiting = {
        str(n): Ticket(
            str(n), "", "", n - len(jobs), Demand(_POOL, 1, mib), expected_s=seconds if knows_durations else None
        )
        for n, (mib, seconds) in enumerate(jobs)
    }
    running: dict[str, Reservation] = {}
    ends: list[tuple[float, str]] = []
    now = 0.0
    while waiting or running:
        occupancy = Occupancy(_HOST, list(running.values()), 1, 1, Settings("", "", ""), now)
        for name, decision in schedule(waiting.values(), occupancy).items():
            if decision.placements:
                running[name] = waiting.pop(name).reservation(decision.placements[0], name, now)
                heapq.heappush(ends, (now + jobs[int(name)][1], name))
            elif decision.needs_wakeup:
                waiting[name] = decision.renewed_ticket(now + 1e-6)
        now, ended = heapq.heappop(ends)
        del running[ended]
    return now
