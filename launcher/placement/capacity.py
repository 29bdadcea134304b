"""Works out what is left of a host once every promise is counted.

A card's load is how much of its time is taken, in per cent. Over 100, its jobs slow each other. The constants for that
are from PyG jobs on an H100. A GCN of Cora's size reads 14% busy alone, but two of them read 92%, so "busy" tells light
from heavy only for a lone process. Their memory bus stays under 3%, and GraphSAGE's is near 70%.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence

from msgspec import Struct

from launcher.host import Gpu, GpuProcess, Host
from launcher.placement.reservation import Placement, Reservation
from launcher.settings import Settings
from launcher.units import format_size
from launcher.values import replace

FILLS_A_CARD_PERCENT = 75
"""Two jobs that are each this busy get no more done together than one after the other."""
UNKNOWN_JOB_PERCENT = 50
"""What a job is taken to need that has never run alone and has not reached its card yet."""

_LIGHT_PROCESS_PERCENT = 14
_BUSY_PER_BUS_PERCENT = 100 / 70

_MARGIN_FOR_WAITERS_MIB = 256
"""The guard cannot hold a job to the very MiB, and a waiting job starts only if all of its share is free."""


class Promise(Struct, frozen=True):
    """Memory on one card that a reservation is entitled to."""

    made_at: float
    mib: int | None
    """What the card gets back when it ends; None for the whole card."""
    ends_at: float | None = None
    """When it is expected to end."""


class CardCapacity(Struct, frozen=True):
    """What one card can still take."""

    gpu: Gpu
    available_mib: int
    """Below zero where more is promised or held than is free."""
    idle: bool
    closed: bool = False
    """Promised whole, or in a compute mode that admits no second process."""
    promises: tuple[Promise, ...] = ()
    """The oldest first."""
    load_percent: int = 0
    """How much of its time is known to be taken; see `_load_of`."""
    unknown_jobs: int = 0
    """Jobs that will add to that load, by how much nobody knows yet."""

    @property
    def offer_mib(self) -> int:
        """The largest share that the card could take now."""
        return 0 if self.closed and not self.idle else max(self.available_mib, 0)

    def fits(self, share_mib: int | None) -> bool:
        """Tell whether the card can take that share, or with None a job that wants it whole."""
        # An idle card never shows all its memory as free, yet a share of all of it must be able to start.
        return self.idle or (share_mib is not None and not self.closed and share_mib <= self.available_mib)

    def after(
        self, share_mib: int | None, made_at: float = math.inf, in_use_mib: int = 0, ends_at: float | None = None
    ) -> CardCapacity:
        """Return the card with one more promise. What that job uses already is missing from the free memory."""
        if share_mib is None:
            promise, available = Promise(made_at, None, ends_at), min(self.available_mib, 0)
        else:
            promise = Promise(made_at, max(share_mib, in_use_mib), ends_at)
            available = self.available_mib - max(share_mib - in_use_mib, 0)
        closed, promises = self.closed or share_mib is None, (*self.promises, promise)
        return replace(self, available_mib=available, idle=False, closed=closed, promises=promises)

    def with_load(self, percent: int, unknown_jobs: int = 0) -> CardCapacity:
        """Return the card with that much more to compute."""
        load, unknown = self.load_percent + percent, self.unknown_jobs + unknown_jobs
        return replace(self, load_percent=load, unknown_jobs=unknown)


class FreeCapacity(Struct, frozen=True):
    """The cards, cores and RAM that a host can still give."""

    cards: Mapping[str, CardCapacity]
    cores: tuple[int, ...]
    ram_mib: int
    distances: Mapping[frozenset[str], int]

    def admits(self, placement: Placement) -> bool:
        """Tell whether everything in the placement is free."""
        return (
            all(self.cards[uuid].fits(placement.share_mib) for uuid in placement.gpus)
            and set(placement.cores) <= set(self.cores)
            and placement.ram_mib <= max(self.ram_mib, 0)
        )

    def after(self, placement: Placement) -> FreeCapacity:
        """Return what is left once the placement is taken."""
        load = placement.busy_percent or 0, int(placement.busy_percent is None)
        taken = {uuid: self.cards[uuid].after(placement.share_mib).with_load(*load) for uuid in placement.gpus}
        cores = tuple(core for core in self.cores if core not in placement.cores) if placement.cores else self.cores
        return FreeCapacity({**self.cards, **taken}, cores, self.ram_mib - placement.ram_mib, self.distances)


class Occupancy(Struct, frozen=True):
    """The host and the ledger, read at about one moment."""

    host: Host
    reservations: Sequence[Reservation]
    cpus: int
    ram_mib: int
    settings: Settings
    at: float = 0.0
    idle: frozenset[str] = frozenset()
    """The containers that the site would have suspended for a waiting job."""
    cores: tuple[int, ...] = ()
    """The numbers of the cores, where they are not 0 to `cpus` - 1."""

    @property
    def all_cores(self) -> tuple[int, ...]:
        """The numbers of the host's cores."""
        return self.cores or tuple(range(self.cpus))

    def now(self) -> FreeCapacity:
        """Return what is free now."""
        capacity = self._capacity([self.card(gpu) for gpu in self.host.gpus if not gpu.fault])
        for reservation in self.reservations:
            capacity = capacity.after(replace(reservation.placement, gpus=()))
        return capacity

    def once_jobs_end(self) -> FreeCapacity:
        """Return what is free once all launched jobs have ended. Other processes may never leave."""
        return self._capacity([self._card_later(gpu) for gpu in self.host.gpus if not gpu.fault])

    def without(self, gone: Iterable[Reservation]) -> Occupancy:
        """Return the host as it would be once these reservations had ended."""
        containers = {each.container for each in gone}
        if not containers:
            return self
        host = replace(self.host, gpus=tuple(self._gpu_without(gpu, containers) for gpu in self.host.gpus))
        return replace(self, host=host, reservations=[r for r in self.reservations if r.container not in containers])

    def holders(self, gpu: Gpu) -> list[Reservation]:
        """Return the reservations on a card."""
        return [each for each in self.reservations if gpu.uuid in each.placement.gpus]

    def outsiders(self, gpu: Gpu) -> list[GpuProcess]:
        """Return the card's processes that cannot be traced to one of its reservations."""
        containers = {each.container for each in self.holders(gpu)}
        return [process for process in gpu.processes if process.container not in containers]

    def describe(self, uuids: Container[str]) -> list[str]:
        """Describe what occupies each of these cards, in an indented line each."""
        return [f"  {self._describe(gpu)}" for gpu in self.host.gpus if gpu.uuid in uuids]

    def _gpu_without(self, gpu: Gpu, containers: Container[str]) -> Gpu:
        holders = self.holders(gpu)
        if not (leaving := [each for each in holders if each.container in containers]):
            return gpu
        staying = [process for process in gpu.processes if process.container not in containers]
        used = max((gpu.used_mib or 0) - sum(p.used_mib or 0 for p in gpu.processes if p.container in containers), 0)
        # What cannot be traced goes with the card's last job, if it is no more than could have been that job's.
        traced = [process for process in staying if process.user or process.container]
        untraced = used - sum(process.used_mib or 0 for process in traced)
        shares = sum(each.placement.share_mib or math.inf for each in leaving)
        if leaving == holders and untraced <= shares + self.settings.idle_threshold:
            staying, used = traced, used - untraced
        if gpu.free_mib is None or gpu.used_mib is None:
            return replace(gpu, processes=tuple(staying))
        return replace(gpu, processes=tuple(staying), used_mib=used, free_mib=gpu.free_mib + gpu.used_mib - used)

    def _describe(self, gpu: Gpu) -> str:
        if gpu.fault:
            return f"{gpu}: {gpu.fault}"
        card = self.card(gpu)
        if card.idle:
            return f"{gpu}: idle"
        users = [*map(str, self.holders(gpu)), *map(describe_process, self.outsiders(gpu))]
        held = ", ".join(users) or f"{format_size(gpu.used_mib or 0)} in use by processes that cannot be seen"
        return f"{gpu}: {format_size(card.offer_mib)} available; {held}"

    def _capacity(self, cards: list[CardCapacity]) -> FreeCapacity:
        return FreeCapacity({card.gpu.uuid: card for card in cards}, self.all_cores, self.ram_mib, self.host.distances)

    def _card(self, gpu: Gpu, returned_mib: int, processes: Sequence[GpuProcess]) -> CardCapacity:
        idle = not processes and (gpu.used_mib or 0) - returned_mib < self.settings.idle_threshold
        available = (gpu.free_mib or 0) + returned_mib - self.settings.headroom
        return CardCapacity(gpu, available, idle, closed=gpu.one_process or gpu.free_mib is None)

    def card(self, gpu: Gpu) -> CardCapacity:
        """Return what one card can take now."""
        card, holders = self._card(gpu, 0, gpu.processes), self.holders(gpu)
        for holder in sorted(holders, key=lambda holder: holder.created):
            card = card.after(
                holder.placement.share_mib, holder.created, used_by(holder.container, gpu), holder.expected_end(self.at)
            )
        return card.with_load(*_load_of(gpu, holders))

    def _card_later(self, gpu: Gpu) -> CardCapacity:
        holders = self.holders(gpu)
        if not holders:
            return self._card(gpu, 0, gpu.processes)
        # Memory that cannot be traced is taken for our jobs': a hold then errs towards the waiting job.
        staying = [process for process in self.outsiders(gpu) if process.user is not None]
        return self._card(gpu, (gpu.used_mib or 0) - sum(process.used_mib or 0 for process in staying), staying)


def load_as_read(gpu: Gpu) -> int:
    """Return the load that NVML's figures show, which is 100 at most; 0 if it has none."""
    return _load(gpu, light_processes=max(len(gpu.processes), 1))


def has_busy_process(gpu: Gpu) -> bool:
    """Tell whether some one process may be filling the card's time, as opposed to several light ones."""
    return _load(gpu, light_processes=1) >= FILLS_A_CARD_PERCENT


def _load_of(gpu: Gpu, holders: Sequence[Reservation]) -> tuple[int, int]:
    """Return a card's load, and the number of its jobs that will add to that by an unknown amount.

    The load is what its jobs are known to need from earlier runs, or what it shows if that is more.
    """
    present = {process.container for process in gpu.processes}
    here = sum(each.placement.busy_percent or 0 for each in holders if each.container in present)
    to_come = [each.placement.busy_percent for each in holders if each.container not in present]
    # NVML's figure lags, so a card that has just been left still reads as busy.
    shown = load_as_read(gpu) if holders or gpu.processes else 0
    return max(here, shown) + sum(filter(None, to_come)), to_come.count(None)


def _load(gpu: Gpu, light_processes: int) -> int:
    busy = gpu.busy_percent or 0
    if len(gpu.processes) == 1 or gpu.memory_bus_percent is None:
        return busy
    return min(busy, round(_LIGHT_PROCESS_PERCENT * light_processes + _BUSY_PER_BUS_PERCENT * gpu.memory_bus_percent))


def limit_for(container: str, share_mib: int, gpu: Gpu, occupancy: Occupancy, for_waiters_mib: int = 0) -> int | None:
    """Return all of a card that is neither promised to others nor used by them, and at least the share.

    Returns None where no other job is on the card, so that there is nobody to protect.
    """
    if occupancy.settings.stop_overgrown:
        return share_mib
    others = neighbours(container, gpu, occupancy)
    if not (others or for_waiters_mib) or gpu.free_mib is None:
        return None
    promised = sum(max(each.placement.share_mib or 0, used_by(each.container, gpu)) for each in others)
    promised += for_waiters_mib and for_waiters_mib + occupancy.settings.headroom + _MARGIN_FOR_WAITERS_MIB
    outside = sum(each.used_mib or 0 for each in occupancy.outsiders(gpu) if each.user and each.container != container)
    # A little memory of no process is the display's. More is the jobs' own, on a host that hides their processes.
    untraced = min(untraced_mib(gpu), occupancy.settings.idle_threshold)
    return max(gpu.free_mib + (gpu.used_mib or 0) - promised - outside - untraced, share_mib)


def neighbours(container: str, gpu: Gpu, occupancy: Occupancy) -> list[Reservation]:
    """Return the other reservations on a card."""
    return [each for each in occupancy.holders(gpu) if each.container != container]


def excess_mib(reservation: Reservation, gpu: Gpu) -> int:
    """Return what a job holds of a card beyond its share."""
    share_mib = reservation.placement.share_mib
    return 0 if share_mib is None else max(used_by(reservation.container, gpu) - share_mib, 0)


def describe_holder(reservation: Reservation, gpu: Gpu) -> str:
    """Name a job on a card, with what it really holds if that is more than its share."""
    if not excess_mib(reservation, gpu):
        return str(reservation)
    held, share = format_size(used_by(reservation.container, gpu)), format_size(reservation.placement.share_mib or 0)
    return f"{reservation.name} ({reservation.id}, {reservation.user}, holding {held} with a share of {share})"


def untraced_mib(gpu: Gpu) -> int:
    """Return the memory in use on a card that NVML puts down to no process."""
    return max((gpu.used_mib or 0) - sum(process.used_mib or 0 for process in gpu.processes), 0)


def used_by(container: str, gpu: Gpu) -> int:
    """Return the MiB that a container's processes use on a card."""
    return sum(process.used_mib or 0 for process in gpu.processes if process.container == container)


def describe_process(process: GpuProcess) -> str:
    """Describe a process as in `python (pid 12, ann, 2 GiB)`."""
    facts = [f"pid {process.pid}", process.user, process.used_mib and format_size(process.used_mib)]
    return f"{process.program or 'a process'} ({', '.join(fact for fact in facts if fact)})"
