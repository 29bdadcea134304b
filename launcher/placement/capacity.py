"""What is left of a host once every promise is counted."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from launcher.host import Gpu, GpuProcess, Host
from launcher.placement.model import Placement, Reservation
from launcher.settings import Settings
from launcher.units import format_size


class Promise(NamedTuple):
    made_at: float
    mib: int | None
    """What the card gets back when it ends; None for the whole card."""


@dataclass(frozen=True)
class Card:
    gpu: Gpu
    available_mib: int
    """Below zero where more is promised or earmarked than is free."""
    idle: bool
    closed: bool = False
    """Promised whole, or in a compute mode that admits no second process."""
    promises: tuple[Promise, ...] = ()
    """The oldest first."""

    @property
    def offer_mib(self) -> int:
        return 0 if self.closed and not self.idle else max(self.available_mib, 0)

    def fits(self, share_mib: int | None) -> bool:
        # An idle card never shows all its memory as free, yet a share of all of it must be able to start.
        return self.idle or (share_mib is not None and not self.closed and share_mib <= self.available_mib)

    def after(self, share_mib: int | None, made_at: float = math.inf, in_use_mib: int = 0) -> Card:
        """With one more promise. What its job uses already is missing from the card's free memory anyway."""
        if share_mib is None:
            promise, available = Promise(made_at, None), min(self.available_mib, 0)
        else:
            promise = Promise(made_at, max(share_mib, in_use_mib))
            available = self.available_mib - max(share_mib - in_use_mib, 0)
        return Card(self.gpu, available, False, self.closed or share_mib is None, (*self.promises, promise))


@dataclass(frozen=True)
class FreeCapacity:
    cards: Mapping[str, Card]
    cores: tuple[int, ...]
    ram_mib: int
    distances: Mapping[frozenset[str], int]

    def admits(self, placement: Placement) -> bool:
        return (
            all(self.cards[uuid].fits(placement.share_mib) for uuid in placement.gpus)
            and set(placement.cores) <= set(self.cores)
            and placement.ram_mib <= max(self.ram_mib, 0)
        )

    def after(self, placement: Placement) -> FreeCapacity:
        taken = {uuid: self.cards[uuid].after(placement.share_mib) for uuid in placement.gpus}
        cores = tuple(core for core in self.cores if core not in placement.cores) if placement.cores else self.cores
        return FreeCapacity({**self.cards, **taken}, cores, self.ram_mib - placement.ram_mib, self.distances)


@dataclass(frozen=True)
class Occupancy:
    """The host and the ledger, read at about one moment."""

    host: Host
    reservations: Sequence[Reservation]
    cpus: int
    ram_mib: int
    settings: Settings

    def now(self) -> FreeCapacity:
        room = self._room([self.card(gpu) for gpu in self.host.gpus if not gpu.fault])
        for reservation in self.reservations:
            room = room.after(replace(reservation.placement, gpus=()))
        return room

    def once_jobs_end(self) -> FreeCapacity:
        """What waiting can bring: processes that were not started through a launcher may never leave."""
        return self._room([self._card_later(gpu) for gpu in self.host.gpus if not gpu.fault])

    def holders(self, gpu: Gpu) -> list[Reservation]:
        return [each for each in self.reservations if gpu.uuid in each.placement.gpus]

    def outsiders(self, gpu: Gpu) -> list[GpuProcess]:
        """Processes that cannot be traced to a reservation of this card."""
        containers = {each.container for each in self.holders(gpu)}
        return [process for process in gpu.processes if process.container not in containers]

    def describe(self, uuids: Container[str]) -> list[str]:
        """An indented line on what occupies each of those cards."""
        return [f"  {self._describe(gpu)}" for gpu in self.host.gpus if gpu.uuid in uuids]

    def _describe(self, gpu: Gpu) -> str:
        if gpu.fault:
            return f"{gpu}: {gpu.fault}"
        card = self.card(gpu)
        if card.idle:
            return f"{gpu}: idle"
        users = [*map(str, self.holders(gpu)), *map(describe_process, self.outsiders(gpu))]
        held = ", ".join(users) or f"{format_size(gpu.used_mib or 0)} in use by processes that cannot be seen"
        return f"{gpu}: {format_size(card.offer_mib)} available; {held}"

    def _room(self, cards: list[Card]) -> FreeCapacity:
        return FreeCapacity(
            {card.gpu.uuid: card for card in cards},
            tuple(range(self.cpus)),
            self.ram_mib,
            self.host.distances,
        )

    def _card(self, gpu: Gpu, returned_mib: int, processes: Sequence[GpuProcess]) -> Card:
        idle = not processes and (gpu.used_mib or 0) - returned_mib < self.settings.idle_threshold
        available = (gpu.free_mib or 0) + returned_mib - self.settings.headroom
        return Card(gpu, available, idle, closed=gpu.one_process or gpu.free_mib is None)

    def card(self, gpu: Gpu) -> Card:
        card = self._card(gpu, 0, gpu.processes)
        for holder in sorted(self.holders(gpu), key=lambda holder: holder.created):
            card = card.after(holder.placement.share_mib, holder.created, used_by(holder.container, gpu))
        return card

    def _card_later(self, gpu: Gpu) -> Card:
        holders = self.holders(gpu)
        if not holders:
            return self._card(gpu, 0, gpu.processes)
        # Memory that cannot be traced is taken for our jobs': the earmark then errs towards the waiting job.
        staying = [process for process in self.outsiders(gpu) if process.user is not None]
        return self._card(gpu, (gpu.used_mib or 0) - sum(process.used_mib or 0 for process in staying), staying)


def used_by(container: str, gpu: Gpu) -> int:
    return sum(process.used_mib or 0 for process in gpu.processes if process.container == container)


def describe_process(process: GpuProcess) -> str:
    facts = [f"pid {process.pid}", process.user, process.used_mib and format_size(process.used_mib)]
    return f"{process.program or 'a process'} ({', '.join(fact for fact in facts if fact)})"
