import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.compat import judge
from launcher.errors import LaunchError
from launcher.host import Gpu, GpuProcess, Host
from launcher.job import DEFAULT_IMAGE, Gpus, Job
from launcher.placement import Demand, Placement, Reservation
from launcher.placement.capacity import Occupancy
from launcher.placement.choice import choose_hold, place
from launcher.placement.estimates import after_out_of_memory
from launcher.placement.pool import EXCLUDED, demand_for
from launcher.scheduling.policy import schedule
from launcher.scheduling.tickets import Ticket
from launcher.settings import Settings
from launcher.values import replace

SETTINGS = Settings("", "", "")
ALL = ("GPU-0", "GPU-1", "GPU-2", "GPU-3")


def gpu(index, *processes, total=40_000, hidden=0, **facts):
    used = hidden + sum(process.used_mib for process in processes)
    card = Gpu(index, f"GPU-{index}", "A100", (8, 0), total, total - used, used, processes, data_centre=True)
    return replace(card, **facts)


def held(name, index, share=None, user="ann", created=0, **more):
    return Reservation(name, name, user, Placement((f"GPU-{index}",), share, **more), name, created=created)


def occupancy(gpus, reservations=(), distances=None, **site):
    return Occupancy(
        Host("535.129.03", None, tuple(gpus), distances or {}),
        reservations,
        8,
        64_000,
        replace(SETTINGS, **site),
    )


def ticket(name, share=None, count=1, user="ann", since=0, pool=ALL, **more):
    return Ticket(name, name, user, since, Demand(pool, count, share), **more)


def granted(tickets, state):
    return {
        name: [p.gpus for p in decision.placements]
        for name, decision in schedule(tickets, state).items()
        if decision.placements
    }


@pytest.mark.parametrize(
    ("card", "available"),
    [
        (gpu(0), 30_000),
        (gpu(0, GpuProcess(1, 6000, "job")), 30_000),
        (gpu(0, GpuProcess(1, 15_000, "job")), 25_000),
        (gpu(0, hidden=6000), 24_000),
        (gpu(0, GpuProcess(1, 6000, "job"), GpuProcess(2, 5000, None, "bob")), 25_000),
    ],
    ids=["not taken yet", "taken: counted once", "outgrown: true size", "hidden: on top", "an outsider"],
)
def test_available_memory_beside_a_promise_of_10000(card, available):
    assert occupancy([card], [held("job", 0, 10_000)]).now().cards["GPU-0"].available_mib == available


def test_a_whole_gpu_is_the_idle_one_with_most_memory():
    cards = [gpu(0, GpuProcess(1, 1)), gpu(1, hidden=1500), gpu(2, hidden=300), gpu(3, hidden=5)]
    room = occupancy(cards).now()
    assert place(Demand(ALL, 1), room).gpus == ("GPU-3",)
    assert place(Demand(ALL, 3), room) is None
    assert place(Demand(ALL, 3), occupancy(cards, idle_threshold=2048).now()).gpus == ALL[1:]


def test_shares_spread_until_somebody_waits():
    state = occupancy([gpu(0), gpu(1)], [held("a", 0, 25_000)])
    assert granted([ticket("small", 10_000)], state) == {"small": [("GPU-1",)]}
    both = [ticket("small", 10_000), ticket("whole", since=1)]
    assert granted(both, state) == {"small": [("GPU-0",)], "whole": [("GPU-1",)]}


def test_headroom_and_cards_that_cannot_be_shared():
    assert place(Demand(ALL, 1, 29_000), occupancy([gpu(0)], [held("a", 0, 10_000)], headroom=2000).now()) is None
    assert place(Demand(ALL, 1, 100), occupancy([gpu(0, one_process=True)], [held("a", 0, 100)]).now()) is None


def test_several_cards_are_of_one_model_and_close_together():
    pairs = {frozenset((a, b)): 40 for a in ALL for b in ALL}
    cards = [gpu(0, name="T4"), gpu(1), gpu(2), gpu(3)]
    links = pairs | {frozenset(ALL[:2]): 0, frozenset(("GPU-1", "GPU-3")): 0, frozenset(ALL[2:]): 10}
    assert place(Demand(ALL, 2), occupancy(cards, distances=links).now()).gpus == ("GPU-1", "GPU-3")
    links[frozenset(("GPU-1", "GPU-3"))] = 40
    assert place(Demand(ALL, 2), occupancy(cards, distances=links).now()).gpus == ("GPU-2", "GPU-3")


def test_the_fastest_card_comes_first():
    cards = [gpu(0, speed=1), gpu(1, speed=9), gpu(2, capability=(8, 6), speed=1)]
    assert place(Demand(ALL, 3, order="fastest"), occupancy(cards).now()).gpus == ("GPU-2", "GPU-1", "GPU-0")


def test_cores_and_ram_are_reserved():
    room = occupancy([gpu(0)], [held("a", 0, 1, cores=(0, 1, 2), ram_mib=60_000)]).now()
    assert place(Demand(cpus=5, ram_mib=4000), room) == Placement(cores=(3, 4, 5, 6, 7), ram_mib=4000)
    assert place(Demand(cpus=6), room) is None
    assert place(Demand(ram_mib=4001), room) is None


def pool(gpus, mask=None, **site):
    host = Host("535.129.03", (12, 2), (gpu(0), gpu(1), gpu(2, name="Tesla T4", total=15_000), gpu(3)))
    job = Job("", "job", "", "x", gpus=gpus)
    return demand_for(job, host, judge(DEFAULT_IMAGE, None, host), replace(SETTINGS, **site), mask).pool


@pytest.mark.parametrize(
    ("wanted", "mask", "indices"),
    [
        (Gpus(), "2, 3", "23"),
        (Gpus(), "1,x,3", "1"),
        (Gpus(), "GPU-3", "3"),
        (Gpus(ids=("3", "0"), count=2, order="ids"), None, "30"),
        (Gpus(model="t4"), None, "2"),
        (Gpus(memory_mib=20_000, exclusive=True), None, "013"),
    ],
)
def test_the_pool(wanted, mask, indices):
    assert pool(wanted, mask) == tuple(f"GPU-{index}" for index in indices)


@pytest.mark.parametrize(
    ("wanted", "mask", "site", "said"),
    [
        (Gpus(count=5), None, {}, "can give it 4"),
        (Gpus(memory_mib=50_000), None, {}, "has only 40000 MiB"),
        (Gpus(ids=("7",)), None, {}, "GPUs are 0, 1, 2, 3"),
        (Gpus(), "", {}, "CUDA_VISIBLE_DEVICES"),
        (Gpus(count="all"), "1,1", {}, "CUDA_VISIBLE_DEVICES"),
        (Gpus(ids=("0",)), None, {"exclude_gpus": ("0",)}, "site's settings"),
        (Gpus(count=3), None, {"gpus_per_user": 2}, "allows each user 2"),
    ],
)
def test_what_can_never_fit(wanted, mask, site, said):
    with pytest.raises(LaunchError, match=said) as refusal:
        pool(wanted, mask, **site)
    assert refusal.value.exit_code == 78


@pytest.mark.parametrize(
    ("share", "card", "needed", "again"),
    [
        (5000, 20_000, 6000, Demand(ALL[:2], 1, 10_000)),
        (15_000, 20_000, None, Demand(("GPU-1",), 1, 30_000)),
        (30_000, 40_000, None, Demand(("GPU-1",), 1, None)),
        (None, 20_000, 21_000, Demand(("GPU-1",), 1, None)),
        (None, 40_000, 100, None),
        (5000, 20_000, 50_000, None),
    ],
)
def test_growth_after_running_out_of_memory(share, card, needed, again):
    host = Host("", None, (gpu(0, total=20_000), gpu(1)))
    assert after_out_of_memory(Demand(ALL[:2], 1, share), host, card, needed) == again


def test_order_is_least_held_then_priority_then_age():
    state = occupancy([gpu(0), gpu(1)], [held("a", 0, user="ann")])
    anns = [ticket("old", since=1), ticket("urgent", since=2, priority=5)]
    assert list(schedule([*anns, ticket("bobs", user="bob", since=3, priority=-9)], state)) == [
        "bobs",
        "urgent",
        "old",
    ]


def test_whoever_is_next_in_line_stays_so_when_an_older_sweeps_last_run_ends():
    sweep, large = ticket("sweep", runs=20), ticket("large", count=2, user="bob", since=5)
    decision = schedule([sweep, large], occupancy([gpu(0), gpu(1)], [held("run", 0)]))["large"]
    assert (decision.next_in_line, decision.needs_wakeup) == (True, True)
    assert list(granted([sweep, replace(large, next_in_line_since=6)], occupancy([gpu(0), gpu(1)]))) == ["large"]


def test_small_jobs_fill_gaps_but_not_the_held_card():
    state = occupancy([gpu(0), gpu(1)], [held("a", 0, 15_000), held("b", 1, 30_000, created=1)])
    waiting = [
        ticket("large", 30_000),
        ticket("fits", 8000, since=1),
        ticket("would starve it", 8000, since=2),
    ]
    assert granted(waiting, state) == {"fits": [("GPU-1",)]}
    assert "kept for large" in schedule(waiting, state)["would starve it"].reason


@pytest.mark.parametrize(
    ("share", "on_0", "on_1", "kept"),
    [
        (30_000, [(20_000, 12)], [(30_000, 11)], 1),
        (30_000, [(20_000, 1)], [(30_000, 12)], 1),
        (30_000, [(20_000, 2)], [(30_000, 1)], 1),
        (30_000, [(15_000, 11), (15_000, 14)], [(25_000, 13), (5000, 15)], 1),
        (None, [(None, 1)], [(5000, 11), (5000, 12)], 1),
        (None, [(5000, 1), (5000, 11)], [(5000, 12), (5000, 13)], 1),
    ],
    ids=["earlier", "turns over", "both old", "the last in the way counts", "whole", "whole needs all to end"],
)
def test_the_hold_goes_where_the_jobs_in_the_way_should_end_first(share, on_0, on_1, kept):
    for swap in (0, 1):
        jobs = [(card ^ swap, *job) for card, some in enumerate((on_0, on_1)) for job in some]
        state = occupancy([gpu(0), gpu(1)], [held(str(job), job[0], job[1], created=job[2]) for job in jobs])
        assert choose_hold(Demand(ALL, 1, share), 10, state.now(), state.once_jobs_end()).gpus == (ALL[kept ^ swap],)


def test_a_user_who_goes_first_leaves_the_idle_card_to_an_older_job_that_needs_it():
    state = occupancy([gpu(0), gpu(1)], [held("a", 0, 5000)])
    waiting = [ticket("whole"), ticket("small", 5000, user="bob", since=1)]
    assert granted(waiting, state) == {"small": [("GPU-0",)], "whole": [("GPU-1",)]}


def test_a_head_that_is_pinned_to_one_card_lets_nobody_starve_on_another():
    state = occupancy([gpu(0), gpu(1)], [held("a", 0), held("b", 1, 15_000)])
    waiting = [ticket("pinned", pool=("GPU-0",)), ticket("large", 30_000, since=1), ticket("small", 9000, since=2)]
    assert granted(waiting, state) == {}


def test_a_card_that_breaks_during_the_wait_is_the_reason():
    state = occupancy([gpu(0, fault="has fallen off the bus")])
    assert schedule([ticket("job")], state)["job"].reason == "GPU 0 (A100): has fallen off the bus"


def test_a_card_that_the_driver_no_longer_finds_is_the_reason():
    state = occupancy([gpu(0, fault="has fallen off the bus", uuid="unknown-0")])
    lost = Ticket("job", "job", "ann", 1, Demand(("GPU-0",), 1))
    assert schedule([lost], state)["job"].reason == "1 of the GPUs that it could use cannot be found any more"


@pytest.mark.parametrize(
    ("demand", "reason"),
    [
        (Demand(ALL[:2], 1, 24_576), "needs 24 GiB, and the emptiest GPU has 15 GiB"),
        (Demand(ALL[:2], 2, 12_288), "needs 12 GiB on 2 GPUs, and that is free on 1"),
        (Demand(ALL[:2], 1), "needs an idle GPU, and there is none"),
        (Demand(ALL[:3], 3), "needs 3 idle GPUs, and there is 1"),
        (Demand(cpus=8), "needs 8 of the host's cores, with 7 free"),
        (Demand(ram_mib=63_488), "needs 62 GiB of RAM, with 61.5 GiB free"),
    ],
)
def test_the_next_in_line_is_told_what_it_lacks(demand, reason):
    holders = [held("a", 0, 24_640, cores=(0,), ram_mib=1024), held("b", 1, 30_000)]
    decision = schedule([Ticket("job", "job", "ann", 1, demand)], occupancy(map(gpu, range(3)), holders))["job"]
    assert decision.reason == f"next in line; {reason}"


def test_a_card_that_an_outsider_holds_is_not_held_for_a_waiter():
    state = occupancy([gpu(0, GpuProcess(1, 20_000, None, "bob"))])
    assert granted([ticket("whole"), ticket("small", 5000, since=1)], state) == {"small": [("GPU-0",)]}


def test_a_user_at_the_limit_holds_nobody_up():
    state = occupancy([gpu(0), gpu(1), gpu(2)], [held("a", 0), held("b", 1, 20_000, user="bob")], gpus_per_user=1)
    assert list(granted([ticket("more"), ticket("half", 20_000, user="bob", since=1, runs=5)], state).values()) == [
        [("GPU-1",)]
    ]


def test_a_job_on_a_card_that_is_being_drained_still_counts_against_its_user():
    state = occupancy([gpu(0, fault=EXCLUDED), gpu(1)], [held("a", 0)], gpus_per_user=1)
    assert granted([ticket("more")], state) == {}


JOBS = st.tuples(
    st.none() | st.integers(1000, 40_000),
    st.integers(1, 4),
    st.sampled_from(["ann", "bob"]),
    st.integers(1, 5),
)


def simulate(arrivals, steps):
    """Each step, `arrivals(step)` join the queue and all that may start does. Gives the names that started."""
    cards, queue, running, started = [gpu(index) for index in range(4)], {}, [], []
    for step in range(steps):
        running = [(end, each) for end, each in running if end > step]
        for number, (share, count, user, length) in enumerate(arrivals(step)):
            queue[f"{step}.{number}"] = (
                ticket(f"{step}.{number}", share, count, user, step + number / 100),
                length,
            )
        for name, decision in schedule(
            [t for t, _ in queue.values()], occupancy(cards, [r for _, r in running])
        ).items():
            if decision.next_in_line and decision.ticket.next_in_line_since is None:
                queue[name] = replace(decision.ticket, next_in_line_since=step + 0.5), queue[name][1]
            for placement in decision.placements:
                assert len(set(placement.gpus)) == decision.ticket.demand.count
                reservation = Reservation(name, name, decision.ticket.user, placement, name, created=step)
                running.append((step + queue.pop(name)[1], reservation))
                started.append(name)
        for uuid in ALL:
            assert sum(r.placement.share_mib or 40_000 for _, r in running if uuid in r.placement.gpus) <= 40_000
    return started


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(JOBS, max_size=12))
def test_no_card_is_ever_over_capacity_and_all_jobs_start(jobs):
    assert len(simulate(lambda step: jobs[3 * step : 3 * step + 3], 65)) == len(jobs)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    JOBS,
    st.lists(
        st.tuples(st.integers(1000, 15_000), st.just(1), st.sampled_from(["bob", "cy", "ann"]), st.integers(2, 5)),
        min_size=2,
        max_size=4,
    ),
)
def test_an_endless_stream_of_small_jobs_starves_no_large_one(large, stream):
    assert "3.0" in simulate(lambda step: [large] if step == 3 else stream, 30)


@pytest.mark.parametrize("lasting", [None, 12_000])
@pytest.mark.parametrize("large", [None, 35_000])
def test_a_large_job_does_not_wait_for_a_week_long_one_while_other_cards_turn_over(lasting, large):
    others = {0: [(lasting, 1, "ann", 10_000)], 10: [(large, 1, "ann", 1)]}
    assert "10.0" in simulate(lambda step: [*others.get(step, []), (15_000, 1, "ann", 7)], 50)
