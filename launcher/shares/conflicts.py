"""Tells when a card can no longer keep its promises, and whose growth has brought that about."""

from collections import Counter, deque

from launcher.host import Gpu
from launcher.placement.capacity import Occupancy, neighbours

TOLERANCE_MIB = 64
OUTSIDERS = ""
"""Stands for all processes that belong to no job, in place of a container's id."""

_LOOK_BACK_S = 3.0
"""A job can grow while a promise is being made, so that its first sample after that still shows no conflict."""


class CardConflicts:
    """One card, as one attempt with a share sees it. `before` is the card just before a new attempt's start."""

    def __init__(self, container: str, share_mib: int, before: Gpu | None, earlier_peak_mib: int = 0) -> None:
        self.has_conflict = False
        self.growth: dict[str, int] = {}
        """During a conflict, by container: what has been added beyond its share since before the conflict."""
        self.use_before_mib = 0
        """The attempt's own, at the last sample without a conflict."""
        self._container = container
        self._share_mib = share_mib
        self._before = before
        self._earlier_peak_mib = earlier_peak_mib
        self._without_conflict: deque[tuple[float, Counter[str]]] = deque()

    @property
    def grew_most(self) -> bool:
        """Whether the attempt has done more than anybody else to bring the conflict about."""
        return self.growth.get(self._container, 0) >= max([*self.growth.values(), TOLERANCE_MIB + 1])

    def sample(self, gpu: Gpu, occupancy: Occupancy, now: float) -> None:
        """Take in the card as it is now. The attempt's own promise counts, even once its container has exited."""
        shares = {each.container: each.placement.share_mib or 0 for each in neighbours(self._container, gpu, occupancy)}
        shares[self._container] = self._share_mib
        uses, history = _uses(gpu, shares), self._without_conflict
        if not history:
            first = _uses(self._before or gpu, shares)
            first[self._container] = self.use_before_mib = self._earlier_peak_mib
            history.append((now, first))

        unused = sum(max(share - uses[container], 0) for container, share in shares.items())
        self.has_conflict = gpu.free_mib is not None and gpu.free_mib + TOLERANCE_MIB < unused
        if self.has_conflict:
            least = {key: max(min(then[key] for _, then in history), shares.get(key, 0)) for key in uses}
            self.growth = {key: uses[key] - least[key] for key in uses if uses[key] > least[key]}
            return
        self.growth, self.use_before_mib = {}, uses[self._container]
        history.append((now, uses))
        while len(history) > 1 and history[1][0] < now - _LOOK_BACK_S:
            history.popleft()


def _uses(gpu: Gpu, shares: dict[str, int]) -> Counter[str]:
    uses: Counter[str] = Counter()
    for process in gpu.processes:
        uses[process.container if process.container in shares else OUTSIDERS] += process.used_mib or 0
    return uses
