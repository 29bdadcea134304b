"""Backfill, preemption, drains and forecasts: single decisions, and the policy played over time."""

import math
import os
from dataclasses import dataclass

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from launcher.placement.estimates import Timing, estimate_seconds
from launcher.scheduling.forecast import expected_starts
from launcher.scheduling.policy import schedule
from launcher.settings import Drain
from launcher.units import parse_end
from launcher.values import replace
from tests.unit.test_placement import ALL, gpu, granted, held, occupancy, ticket

NOW = 1000.0
CARDS = [gpu(index) for index in range(4)]
EXAMPLES = int(os.environ.get("EXAMPLES", 60))


def state(*reservations, cards=CARDS, at=NOW, **site):
    return replace(occupancy(cards, list(reservations), **site), at=at)


def limited(name, index, deadline, share=None, **fields):
    return replace(held(name, index, share), deadline=deadline, **fields)


def preemptible(name, index, share=None, created=0, user="cy"):
    return replace(held(name, index, share, user, created), give_way_s=5)


def victims(tickets, host):
    return [victim.id for decision in schedule(tickets, host).values() for victim in decision.victims]


@pytest.mark.parametrize(
    ("deadline", "limit_s", "starts"),
    [(2000, 900, True), (2000, 999, False), (2000, None, False), (None, 10, False)],
    ids=["ends in time", "would just not", "has no limit", "the job in the way has none"],
)
def test_held_room_is_lent_only_to_a_job_that_must_end_before_the_latest_start(deadline, limit_s, starts):
    waiting = [ticket("all", count=4), ticket("short", since=1, limit_s=limit_s)]
    host = state(limited("long", 0, deadline))
    assert ("short" in granted(waiting, host), schedule(waiting, host)["all"].starts_by) == (starts, deadline)


def test_an_estimate_is_no_reason_to_lend_room():
    waiting = [ticket("all", count=4), ticket("short", since=1, expected_s=1)]
    assert granted(waiting, state(limited("long", 0, 2000, expected_s=1500))) == {}


def test_the_latest_start_is_the_first_deadline_that_is_enough():
    host = state(*(limited(f"job{n}", n, deadline) for n, deadline in enumerate([5000, 3000, None, 2000])))
    assert [schedule([ticket("job", count=n)], host)["job"].starts_by for n in (1, 2, 3, 4)] == [2000, 3000, 5000, None]


def test_the_card_is_held_whose_job_is_expected_to_end_first():
    jobs = [limited(f"job{n}", n, None, 30_000, expected_s=s) for n, s in enumerate([9000, 1100])]
    waiting = [ticket("large", 35_000), ticket("small", 9000, since=1, runs=2)]
    assert granted(waiting, state(*jobs, cards=CARDS[:2])) == {"small": [("GPU-0",)]}


def test_expected_starts_follow_the_queue_and_leave_out_what_cannot_be_known():
    host = state(limited("first", 0, None, expected_s=1100), cards=CARDS[:1])
    waiting = [ticket("sweep", runs=3, expected_s=50), ticket("unknown", since=1), ticket("last", since=2)]
    assert expected_starts(waiting, host) == {"sweep": 1100, "unknown": 1250}


def test_a_duration_is_learnt_from_the_runs_that_are_most_alike():
    timings = [Timing({"epochs": e, "seed": s}, (), int(e) + int(s)) for e in ("10", "1000") for s in "012"]
    assert [estimate_seconds({"epochs": e, "seed": "9"}, (), timings) for e in ("10", "1000")] == [11, 1001]
    assert estimate_seconds({}, (), []) is None


def test_a_preemptible_job_goes_after_all_others_and_may_use_held_room():
    soft = ticket("soft", user="cy", runs=9, give_way_s=5)
    assert granted([soft, ticket("later", since=5, runs=4)], state()) == {"later": [(uuid,) for uuid in ALL]}
    assert len(granted([soft, ticket("all", count=4)], state(held("long", 0)))["soft"]) == 3


def test_as_few_jobs_give_way_as_will_do_and_the_youngest_first():
    host = state(*(preemptible(f"soft{n}", n // 3, 12_000, created=n) for n in range(6)), cards=CARDS[:2])
    assert victims([ticket("job", 10_000)], host) == ["soft5"]
    assert victims([ticket("job", 4000)], host) == []
    assert victims([ticket("job", 10_000, give_way_s=5)], host) == []


def test_nobody_gives_way_to_a_job_that_could_not_start_then():
    assert victims([ticket("both", count=2)], state(preemptible("soft", 0), held("firm", 1), cards=CARDS[:2])) == []


def test_preemptible_jobs_do_not_count_against_their_users_turn():
    host = state(preemptible("a", 0, user="ann"), preemptible("b", 1, user="ann"), held("c", 2, user="bob"))
    assert list(schedule([ticket("bobs", user="bob"), ticket("anns", since=1)], host)) == ["anns", "bobs"]


@pytest.mark.parametrize(
    ("waiter", "suspended"),
    [
        (ticket("job"), ["idle"]),
        (ticket("job", count=2), []),
        (ticket("job", give_way_s=5), []),
    ],
    ids=["it can start then", "it could not", "preemptible"],
)
def test_an_idle_job_is_suspended_only_if_that_lets_a_waiter_start(waiter, suspended):
    host = replace(state(held("idle", 0), held("busy", 1), cards=CARDS[:2]), idle=frozenset(["idle"]))
    assert victims([waiter], host) == suspended


@pytest.mark.parametrize(
    ("drains", "is_open"),
    [
        ([Drain("all")], False),
        ([Drain("GPU-1")], True),
        ([Drain("GPU-0", until=NOW - 1)], True),
        ([Drain("GPU-0", for_user="ann")], True),
        ([Drain("GPU-0", for_user="bob")], False),
        ([Drain("GPU-0", for_user="ann"), Drain("all")], False),
        ([Drain("all"), Drain("GPU-0", for_user="ann")], True),
        ([Drain("GPU-0"), Drain("all", for_user="ann")], False),
    ],
)
def test_whom_a_drained_card_takes(drains, is_open):
    assert bool(granted([ticket("job")], state(cards=CARDS[:1], drains=tuple(drains)))) == is_open


def test_a_job_that_waits_for_a_drain_says_so_and_is_expected_at_its_end():
    host = state(cards=CARDS[:2], drains=(Drain("all", "new driver", until=5000),))
    assert schedule([ticket("job", pool=ALL[:2])], host)["job"].reason.endswith(": new driver")
    assert expected_starts([ticket("job")], host) == {"job": 5000}


def test_the_end_of_a_drain_is_a_date_a_time_of_day_or_a_duration():
    noon = parse_end("2030-03-01 12:00", 0)
    ends = [parse_end(text, noon) - noon for text in ("2h", "18:00", "8:30", "12:00:30", "2030-03-02")]
    assert [end / 3600 for end in ends] == [2, 6, 20.5, 30 / 3600, 12]


@dataclass(frozen=True)
class Work:
    user: str
    share: int | None
    count: int
    steps: int
    spare_steps: int | None
    """By how much its time limit is longer than it needs; None if it has none."""
    is_preemptible: bool
    expected_steps: int | None
    """What history says, which may be far off."""


STEP_S = 60


def works(users=("ann", "bob", "cy"), has_limit=False, is_firm=False):
    spare = st.integers(0, 6) if has_limit else st.none() | st.integers(0, 6)
    is_preemptible = st.just(False) if is_firm else st.booleans()
    shares, steps = st.none() | st.integers(1000, 40_000), st.integers(1, 6)
    counts = st.sampled_from([1, 1, 1, 2, 4])
    return st.builds(Work, st.sampled_from(users), shares, counts, steps, spare, is_preemptible, st.none() | steps)


class Play:
    """The policy over time, as supervisors carry it out. It checks every step for overbooking and broken promises."""

    def __init__(self, **site):
        self.now, self.started, self.ended, self.promised = NOW, {}, set(), {}
        self._site, self._waiting, self._running, self._works = site, {}, {}, {}

    def step(self, arrivals):
        for name in [name for name, (_, end) in self._running.items() if end <= self.now]:
            del self._running[name]
            self.ended.add(name)
        for work in arrivals:
            name = f"job{len(self._works)}"
            limit_s = None if work.spare_steps is None else (work.steps + work.spare_steps) * STEP_S
            waiting = ticket(name, work.share, work.count, work.user, self.now + len(self._works) / 1000)
            expected_s, give_way_s = work.expected_steps and work.expected_steps * STEP_S, work.is_preemptible or None
            self._waiting[name] = replace(waiting, limit_s=limit_s, expected_s=expected_s, give_way_s=give_way_s)
            self._works[name] = work, self._waiting[name]
        for _ in range(100):
            if not self._carry_out_one():
                break
        else:
            raise AssertionError("the policy does not come to rest")
        late = [name for name, at in self.promised.items() if name not in self.started and at <= self.now]
        assert late == [], "it was delayed past its latest start"
        self.now += STEP_S

    def _carry_out_one(self):
        host = state(*(each for each, _ in self._running.values()), at=self.now, **self._site)
        for name, decision in schedule(self._waiting.values(), host).items():
            for victim in decision.victims:
                assert (victim.is_preemptible, decision.ticket.is_preemptible) == (True, False)
                del self._running[victim.id]
                self._waiting[victim.id] = self._works[victim.id][1]
            if decision.placements:
                self._start(self._waiting.pop(name), decision.placements[0])
            elif decision.needs_wakeup:
                self._waiting[name] = decision.renewed_ticket(self.now)
            if decision.starts_by:
                self.promised[name] = min(self.promised.get(name, math.inf), decision.starts_by)
            if decision.victims or decision.needs_wakeup:
                return True
        return False

    def _start(self, waiting, placement):
        end = self.now + self._works[waiting.id][0].steps * STEP_S
        self._running[waiting.id] = waiting.reservation(placement, waiting.id, self.now), end
        self.started.setdefault(waiting.id, self.now)
        for uuid in ALL:
            on_it = [each.placement for each, _ in self._running.values() if uuid in each.placement.gpus]
            assert sum(each.share_mib or 40_000 for each in on_it) <= 40_000, "a card is overbooked"


def seeded(examples):
    return settings(derandomize=True, max_examples=examples, deadline=None, database=None)


@seeded(EXAMPLES)
@given(st.lists(st.lists(works(), max_size=3), max_size=6))
def test_backfill_and_preemption_never_overbook_and_every_job_ends(arrivals):
    play = Play()
    for step in range(7 * 18):
        play.step(arrivals[step] if step < len(arrivals) else [])
    assert len(play.ended) == sum(map(len, arrivals))


@seeded(EXAMPLES)
@given(st.lists(st.lists(works(has_limit=True), max_size=3), min_size=4, max_size=14))
@example([[Work("ann", None, 1, 6, 0, False, None), Work("ann", None, 4, 1, 0, False, None)]] * 4)
def test_the_first_in_line_is_never_delayed_past_its_latest_start(arrivals):
    play = Play()
    for step in range(40):
        play.step(arrivals[step] if step < len(arrivals) else [])
    assert all(play.started[name] <= at for name, at in play.promised.items() if at < play.now)


@seeded(EXAMPLES // 2)
@given(
    works(users=["ann"], is_firm=True),
    works(users=["ann"], is_firm=True),
    st.lists(works(users=["bob", "cy", "dan"]), min_size=1, max_size=3),
)
def test_no_stream_of_other_users_jobs_starves_a_job(lasting, large, stream):
    """Its user holds something all along, so that fair share alone would always let the others go first."""
    play = Play(overdue_after=5 * STEP_S)
    play.step([replace(lasting, share=1000, count=1, steps=10_000, spare_steps=None)])
    play.step(stream)
    play.step([replace(large, share=min(large.share or 39_000, 39_000))])
    name = f"job{1 + len(stream)}"
    for _ in range(45):
        if name not in play.started:
            play.step(stream)
    assert name in play.started
