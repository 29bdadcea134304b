"""The guard of one process that has started CUDA: it caps torch's allocator, empties its cache, and reports."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import exchange

LIMITS_EXPIRE_S = 15.0

_MIB = 2**20
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
"""Between two times of emptying the cache. It grows while that does not help, as when the cache is fragmented."""


class _Card:
    """A card that the process uses."""

    def __init__(self, uuid: str, total_mib: float) -> None:
        self.uuid = uuid
        self.total_mib = total_mib
        self.figures: dict[str, Any] = {"peak_tensors_mib": 0.0, "peak_reserved_mib": 0.0}
        self.figures.update(is_capped=False, has_context=False)
        self.fraction: float | None = None
        """What we last told torch."""
        self.reserved_at_expiry_mib: float | None = None

    def note_fraction(self, fraction: float, is_ours: bool) -> None:
        """Note the cap that is now in force."""
        self.fraction = fraction
        self.figures.update(is_capped=is_ours, cap_mib=fraction * self.total_mib if fraction < 1 else None)


class ProcessGuard:
    """Follows the limits that the supervisor publishes. The caller sees that no two methods run at once."""

    def __init__(self, torch: Any, set_fraction: Callable[[float, int], None]) -> None:
        self.uses_graphs = False
        self._has_company = False
        """Another of the job's processes is on one of its cards."""
        self._torch = torch
        self._set_fraction = set_fraction
        self._reports = exchange.Reports()
        self._limits = exchange.read_limits() or {"cards": [], "renewed_at": 0.0}
        self._uuids = visible_cards([card["uuid"] for card in self._limits["cards"]], os.environ)
        self._cards: dict[int, _Card] = {}
        self._own_fractions: dict[int, float] = {}
        self._empty_again_at, self._pause = 0.0, _SHORTEST_PAUSE_S

    @property
    def card_count(self) -> int:
        """The number of the job's cards that this process can see."""
        return len(self._uuids)

    @property
    def keeps_cache(self) -> bool:
        """Whether it is unsafe to empty the cache behind the job's back.

        Graphs use memory by its address. With several cards, torch can free what another card's kernels are yet to
        write: https://github.com/pytorch/pytorch/issues/196257 and 196258.
        """
        return self.uses_graphs or len(self._cards) > 1

    @property
    def update_interval(self) -> float:
        """The seconds until the next update is due."""
        if self._has_company:  # The cap must rise as soon as the other process has let its memory go.
            return 0.05
        return 1.0 if self._has_every_card() else 0.25

    def use_card(self, index: int) -> bool:
        """Note that the process uses a card, and tell whether that is news. To touch any other would open a context."""
        if index in self._cards or not 0 <= index < len(self._uuids):
            return False
        total_mib = self._torch.cuda.get_device_properties(index).total_memory / _MIB
        self._cards[index] = _Card(self._uuids[index], total_mib)
        return True

    def find_cards(self) -> None:
        """Note the cards on which the process has opened a context."""
        for index in range(min(len(self._uuids), self._torch._C._cuda_getDeviceCount())):
            if self._torch._C._cuda_hasPrimaryContext(index):
                self.use_card(index)
                self._cards[index].figures["has_context"] = True

    def note_own_fraction(self, index: int, fraction: float) -> None:
        """Note that the job has set a limit of its own, and so replaced ours."""
        self._own_fractions[index] = fraction
        self.use_card(index)
        if index in self._cards:
            self._cards[index].note_fraction(fraction, is_ours=False)

    def note_oom(self) -> None:
        """Report the figures and the caps at an out-of-memory error. Both may change before the job ends."""
        self.find_cards()
        self.measure()
        for index, card in self._cards.items():
            if card.fraction is None:
                card.note_fraction(self._own_fraction(index), is_ours=False)
            card.figures["at_oom"] = {**card.figures, "at_oom": None}
        self.report()

    def update(self) -> None:
        """Bring the caps up to date, and report."""
        self.find_cards()
        if not self._cards:
            return
        self.measure()
        self._limits = exchange.read_limits() or self._limits
        limits, others = {card["uuid"]: card for card in self._limits["cards"]}, self._reports.others()
        self._has_company = any(card.uuid in each for each in others for card in self._cards.values())
        for index, card in self._cards.items():
            on_card = [each[card.uuid] for each in others if each.get(card.uuid, {}).get("has_context")]
            self._cap(index, card, self._allowed_mib(card, limits[card.uuid], on_card))
        self.find_cards()  # Setting a cap may have opened one.
        self.report()

    def measure(self) -> None:
        """Read torch's statistics. The peaks are kept here, since a job may reset torch's."""
        for index, card in self._cards.items():
            statistics = self._torch._C._cuda_memoryStats(index)
            for ours, theirs in (("tensors_mib", "allocated_bytes"), ("reserved_mib", "reserved_bytes")):
                found = statistics[theirs]["all"]
                card.figures[ours] = found["current"] / _MIB
                card.figures[f"peak_{ours}"] = max(card.figures[f"peak_{ours}"], found["peak"] / _MIB)

    def report(self, has_ended: bool = False) -> None:
        """Write down the figures as they were last measured."""
        if cards := {card.uuid: card.figures for card in self._cards.values()}:
            self._reports.write(cards, self.keeps_cache, has_ended)

    def lift_caps(self) -> None:
        """Leave only the job's own limits in force."""
        for index, card in self._cards.items():
            self._cap(index, card, None)

    def _has_every_card(self) -> bool:
        return sum(card.figures["has_context"] for card in self._cards.values()) == len(self._uuids)

    def _allowed_mib(self, card: _Card, published: dict[str, Any], others: list[dict[str, Any]]) -> float | None:
        """Return the cap, if any. A limit that nobody has renewed falls to the share, but not below the present use."""
        if published["share_mib"] is None:
            return None
        if abs(time.time() - self._limits["renewed_at"]) < LIMITS_EXPIRE_S:
            card.reserved_at_expiry_mib, limit_mib = None, published["limit_mib"]
            return None if limit_mib is None else allowance(published, limit_mib, card.figures, others)
        if card.reserved_at_expiry_mib is None:
            card.reserved_at_expiry_mib = float(card.figures["reserved_mib"])
        return max(allowance(published, published["share_mib"], card.figures, others), card.reserved_at_expiry_mib)

    def _cap(self, index: int, card: _Card, allowed_mib: float | None) -> None:
        if allowed_mib is None and not card.figures["is_capped"]:
            return
        own = self._own_fraction(index)
        fraction = own if allowed_mib is None else min(own, allowed_mib / card.total_mib)
        if fraction != card.fraction:
            with self._torch.cuda.device(index):  # Setting the fraction selects the card, and this undoes that.
                self._set_fraction(fraction, index)
        card.note_fraction(fraction, is_ours=fraction < own)
        if allowed_mib is not None and card.figures["reserved_mib"] > max(allowed_mib, card.figures["tensors_mib"]):
            with self._torch.cuda.device(index):
                self._empty_cache(card, allowed_mib)

    def _own_fraction(self, index: int) -> float:
        """Return the job's own limit. Recent releases of torch also take one from PYTORCH_CUDA_ALLOC_CONF.

        Where there is none, cudaMallocAsync gives a huge number.
        """
        if index not in self._own_fractions:
            get_fraction = getattr(self._torch._C, "_cuda_getMemoryFraction", None)
            with self._torch.cuda.device(index):
                self._own_fractions[index] = min(get_fraction(index), 1.0) if get_fraction else 1.0
        return self._own_fractions[index]

    def _empty_cache(self, card: _Card, allowed_mib: float) -> None:
        """Give back what is cached: torch looks at its cap only when it asks the driver for more."""
        if not self.keeps_cache and time.monotonic() >= self._empty_again_at:
            self._torch.cuda.empty_cache()
            self.measure()
            has_helped = card.figures["reserved_mib"] <= allowed_mib
            self._pause = _SHORTEST_PAUSE_S if has_helped else min(2 * self._pause, _LONGEST_PAUSE_S)
            self._empty_again_at = time.monotonic() + self._pause


def allowance(
    card: Mapping[str, Any], limit_mib: float, own: Mapping[str, Any], others: Sequence[Mapping[str, Any]]
) -> float:
    """Return the MiB that this process's allocator may reserve, given a `CardLimit` and the processes' `CardReport`s.

    Each process keeps what it has needed, and the rest is divided equally. But none is refused what the others leave
    of the job's share, so one that does all the work is not held to a half because a helper has opened the card.
    """
    count = 1 + len(others)
    overhead = card["overhead_mib"] + exchange.USUAL_CONTEXT_MIB * max(count - card["measured_processes"], 0)
    budget = limit_mib - overhead

    def kept(process: Mapping[str, Any]) -> float:
        return float(max(process["tensors_mib"], min(process["peak_reserved_mib"], budget / count)))

    divided = kept(own) + (budget - kept(own) - sum(map(kept, others))) / count
    held_by_others = sum(min(kept(other), other["reserved_mib"]) for other in others)
    return float(max(divided, card["share_mib"] - overhead - held_by_others, 0))


def visible_cards(uuids: list[str], environment: Mapping[str, str]) -> list[str]:
    """Return the UUIDs of cuda:0, cuda:1 and so on, given the container's cards in the order of the bus."""
    # With one card the variable is not needed, and a script may have changed it after the driver had read it.
    if "CUDA_VISIBLE_DEVICES" not in environment or len(uuids) == 1:
        return uuids
    visible = []
    for entry in map(str.strip, environment["CUDA_VISIBLE_DEVICES"].split(",")):
        found = [uuid for number, uuid in enumerate(uuids) if entry == str(number) or uuid.startswith(entry or "?")]
        if len(found) != 1:  # As for CUDA, the first invalid entry ends the list.
            break
        visible += found
    return visible
