"""Utilisation: how it is read, learnt, used for placement and shown."""

import pytest

from launcher.cli.describe import chart, closing_line
from launcher.host import GpuProcess, Host
from launcher.host.nvml import Driver
from launcher.job import Gpus, Job
from launcher.placement import Demand, Placement
from launcher.placement.capacity import load_as_read
from launcher.placement.choice import place
from launcher.placement.estimates import Observation, estimate_busy, estimate_memory
from launcher.runs.record import Record
from launcher.runs.samples import MAX_POINTS, SampleCollector, Samples
from launcher.scheduling.next_run import LiveCompute, observe
from launcher.shares.usage import GpuUsage
from launcher.values import replace
from tests.bench import A100, card
from tests.unit.test_placement import ALL, gpu, granted, held, occupancy, ticket

JOB = Job("/p/job.yaml", "train", "/p", "x")


@pytest.mark.parametrize(
    ("work", "busy", "load"),
    [
        ([], 0, 0),
        ([None], 0, 0),
        (["light"], 14, 14),
        (["light"] * 2, 92, 29),
        (["light"] * 4, 99, 59),
        (["heavy"], 98, 98),
        (["heavy", "light"], 100, 100),
    ],
)
def test_light_jobs_together_read_as_busy_but_are_not_taken_for_heavy(machine, work, busy, load):
    for kind in work:
        machine.occupy(0, 1000).work(kind)
    read = Driver().read().gpus[0]
    assert (read.busy_percent, load_as_read(read)) == (busy, load)


def test_a_card_or_an_instance_without_the_figure(machine):
    machine.describe(gpus=[card(errors={"nvmlDeviceGetUtilizationRates": 3}), card(mig=(5000,)), A100])
    assert [each.busy_percent for each in Driver().read().gpus] == [None, None, 0]


def working(index, container, mib, busy, bus=0):
    return gpu(index, GpuProcess(index, mib, container), busy_percent=busy, memory_bus_percent=bus)


@pytest.mark.parametrize("pack", [False, True])
def test_a_share_takes_the_least_busy_card_that_fits(pack):
    cards = [
        working(0, "a", 2000, 98, 77),
        working(1, "b", 20_000, 14),
        working(2, "c", 39_000, 0),
        working(3, "d", 30_000, 98, 77),
    ]
    assert place(Demand(ALL, 1, 5000), occupancy(cards).now(), pack=pack).gpus == ("GPU-1",)


def test_a_job_that_is_still_loading_counts_as_its_earlier_runs_did():
    ledger = [held("heavy", 0, 2000, busy_percent=98), held("light", 1, 20_000, busy_percent=14)]
    assert place(Demand(ALL[:2], 1, 5000), occupancy([gpu(0), gpu(1)], ledger).now()).gpus == ("GPU-1",)


def test_new_jobs_do_not_all_pile_on_the_one_card_that_shows_no_load():
    state = occupancy([gpu(0), working(1, "a", 1000, 30)])
    assert granted([ticket("new", 1000, pool=ALL[:2], runs=3)], state)["new"] == [("GPU-0",), ("GPU-1",), ("GPU-0",)]


def test_no_job_that_fits_is_held_back_for_compute():
    busy = replace(ticket("new", 1000, pool=ALL[:1]), demand=Demand(ALL[:1], 1, 1000, busy_percent=98))
    assert granted([busy], occupancy([working(0, "a", 1000, 98, 77)])) == {"new": [("GPU-0",)]}


def seen(*points):
    return [Observation({"mib": mib, "seed": seed}, figure, figure // 250) for mib, seed, figure in points]


SMALL = [("1000", "0", 1000), ("1000", "1", 1050)]


@pytest.mark.parametrize(
    ("points", "asked", "expected"),
    [
        ([], ("1000", "0"), None),
        (SMALL, ("1000", "0"), 1050),
        (SMALL, ("25000", "0"), 1050),
        ([*SMALL, ("25000", "0", 25_000)], ("25000", "1"), 25_000),
        ([*SMALL, ("25000", "0", 25_000)], ("1000", "5"), 1050),
        ([*SMALL, ("25000", "0", 25_000)], ("9000", "1"), 25_000),
        ([*SMALL, ("25000", "3", 25_000)], ("25000", "1"), 25_000),
    ],
)
def test_sweep_points_that_need_different_amounts_are_kept_apart(points, asked, expected):
    parameters = dict(zip(("mib", "seed"), asked, strict=True))
    assert estimate_memory(parameters, seen(*points)) == expected
    assert estimate_busy(parameters, seen(*points)) == (expected and expected // 250)


def test_a_point_that_is_large_in_two_ways_gets_the_larger_of_what_they_needed():
    points = seen(("small", "64", 1000), ("small", "512", 16_000), ("big", "64", 3000))
    assert estimate_memory({"mib": "big", "seed": "512"}, points) == 16_000


def test_a_retry_that_is_still_loading_stands_for_the_share_that_it_was_given():
    retried = Record(
        "a", "a", JOB, 0, "running", attempts=2, peak_gpu_memory_mib=520, retry_demand=Demand(ALL, 1, 28_000)
    )
    assert observe([retried], LiveCompute({}, is_unknown=False))[0].memory_mib == 28_000


OURS, THEIRS = GpuProcess(1, 1000, "ours"), GpuProcess(2, 1000, "theirs")


def after(*periods, share=4000, before=()):
    """The usage after periods of so many seconds, with these processes on the card and that reading."""
    usage, now = GpuUsage("ours", Placement(("GPU-0",), share), Host(gpus=(gpu(0, *before, busy_percent=0),)), 1024), 0
    usage.sample(usage.last, [], now, 0)
    for seconds, processes, busy in periods:
        for _ in range(seconds):
            now += 1
            now_on_card = gpu(0, *processes, busy_percent=busy, memory_bus_percent=70 * (busy == 100))
            usage.sample(Host(gpus=(now_on_card,)), [], now, 0)
    return usage


@pytest.mark.parametrize(
    ("periods", "expected"),
    [
        ([(10, [OURS], 98)], 98),
        ([(10, [], 0), (10, [OURS], 98)], 49),
        ([(10, [THEIRS], 98), (10, [OURS], 14)], 7),
        ([(10, [OURS], 14), (10, [OURS, THEIRS], 92)], 14),
        ([(2, [OURS], 0), (20, [OURS, THEIRS], 92)], None),
        ([(10, [OURS], None)], None),
        ([(10, [], 0)], 0),
    ],
    ids=["alone", "with loading", "another's work", "partly shared", "mostly shared", "no figure", "never there"],
)
def test_a_jobs_own_utilisation(periods, expected):
    assert after(*periods).compute.busy_percent == expected


@pytest.mark.parametrize(("seconds", "expected"), [(0, None), (1, 98), (5, 98)])
def test_the_reading_in_which_its_work_began_does_not_make_a_busy_job_look_light(seconds, expected):
    assert after((3, [OURS], 0), (1, [OURS], 5), (seconds, [OURS], 98)).compute.working_percent == expected


@pytest.mark.parametrize(("busy", "expected"), [(100, 100), (14, None)])
def test_beside_an_idle_process_heavy_work_is_the_newcomers(busy, expected):
    assert after((5, [OURS, THEIRS], busy), before=[THEIRS]).compute.working_percent == expected


@pytest.mark.parametrize(
    ("processes", "busy", "may_be_working"),
    [
        ([OURS], 0, False),
        ([OURS], 1, True),
        ([OURS, THEIRS], 0, False),
        ([OURS, THEIRS], 14, True),
        ([THEIRS], 98, False),
        ([OURS], None, True),
    ],
)
def test_what_cannot_be_known_counts_as_work(processes, busy, may_be_working):
    assert after((1, processes, busy)).compute.may_be_working == may_be_working


def test_a_week_of_samples_stays_small_and_keeps_its_peak_across_a_takeover():
    collector = SampleCollector()
    for minute in range(7 * 24 * 60):
        collector = SampleCollector(collector.samples()) if minute == 5000 else collector
        collector.add(60 * minute, 60, 9000 if minute == 777 else 1000, 50)
    samples = collector.samples()
    assert MAX_POINTS / 2 <= len(samples.memory_mib) <= MAX_POINTS
    assert (sorted(samples.memory_mib)[-2:], set(samples.busy_percent)) == ([1000, 9000], {50})


def test_a_sample_fills_the_time_that_it_stands_for_and_no_more():
    collector = SampleCollector()
    collector.add(0, 0, 100, 10)
    collector.add(5, 3, 200, 20)
    assert collector.samples().memory_mib == (100, None, None, 200, 200, 200)


def test_the_chart():
    samples = Samples(2, (0, 512, None, 2048), (0, 14, None, 98))
    assert chart(Record("a", "a", JOB, 0, samples=samples, gpu_busy_percent=37)) == {
        "memory": "·▃ █  up to 2 GiB",
        "GPU busy": "·▂ █  37% on average",
        "": "from the start, a mark for each 2s",
    }


@pytest.mark.parametrize(
    ("busy", "seconds", "memory", "is_said", "suggests_a_share"),
    [
        (14, 60, None, True, True),
        (14, 60, 4000, True, False),
        (60, 60, None, False, False),
        (None, 60, None, False, False),
        (0, 1, None, False, False),
    ],
)
def test_the_closing_line_of_a_job_that_left_its_card_mostly_idle(busy, seconds, memory, is_said, suggests_a_share):
    times = {"started_at": 1, "finished_at": 1 + seconds}
    run = Record(
        "a",
        "a",
        replace(JOB, gpus=Gpus(1, memory)),
        0,
        "succeeded",
        peak_gpu_memory_mib=900,
        gpu_busy_percent=busy,
        **times,
    )
    assert ("mostly idle, 14% busy" in closing_line(run), "memory: auto" in closing_line(run)) == (
        is_said,
        suggests_a_share,
    )
