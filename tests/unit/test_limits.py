"""A job's limit of GPU memory, giving back, and the watch from outside."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.guard import CardReport, ProcessReport
from launcher.host import GpuProcess, Host
from launcher.placement import Placement
from launcher.placement.capacity import limit_for
from launcher.placement.estimates import share_for
from launcher.scheduling.forecast import wanted_by_waiters
from launcher.shares.limits import ShareWatch
from launcher.shares.usage import GpuUsage
from tests.unit.test_placement import gpu, held, occupancy, ticket

OURS, OTHER = held("ours", 0, 4000), held("other", 0, 20_000)


def card(ours=0, other=0, outside=0, **facts):
    uses = [(1, ours, "ours", "ann"), (2, other, "other", "bob"), (3, outside, None, "eve")]
    return gpu(0, *(GpuProcess(*use) for use in uses if use[1]), **facts)


@pytest.mark.parametrize(
    ("gpu_now", "reservations", "expected"),
    [
        (card(), [OURS], None),
        (card(), [OURS, OTHER], 20_000),
        (card(ours=9000, other=5000), [OURS, OTHER], 20_000),
        (card(other=25_000), [OURS, OTHER], 15_000),
        (card(other=39_000), [OURS, OTHER], 4000),
        (card(outside=6000), [OURS, OTHER], 14_000),
        (card(hidden=300), [OURS, OTHER], 19_700),
        (card(hidden=15_000), [OURS, OTHER], 20_000 - 1024),
    ],
    ids=["alone", "promised", "partly used", "overgrown", "never below the share", "outsider", "display", "hidden"],
)
def test_the_limit_of_a_share_of_4000_beside_one_of_20000(gpu_now, reservations, expected):
    assert limit_for("ours", 4000, gpu_now, occupancy([gpu_now], reservations)) == expected


def test_under_stop_overgrown_the_limit_is_the_share():
    assert limit_for("ours", 4000, card(), occupancy([card()], [OURS], stop_overgrown=True)) == 4000


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 9000), st.integers(0, 9000)), min_size=1, max_size=3))
def test_a_job_at_its_limit_leaves_every_other_its_promise(others):
    now = gpu(0, *(GpuProcess(n, used, f"job{n}") for n, (_, used) in enumerate(others)))
    ledger = [OURS, *(held(f"job{n}", 0, share) for n, (share, _) in enumerate(others))]
    limit = limit_for("ours", 4000, now, occupancy([now], ledger))
    assert now.free_mib - limit == sum(max(share - used, 0) for share, used in others)


@pytest.mark.parametrize(
    ("share", "shrinking", "expected"),
    [
        (10_000, ["ours"], 10_000),
        (10_000, [], 0),
        (30_000, ["ours"], 0),
        (30_000, ["ours", "other"], 30_000),
        (None, ["ours"], 0),
    ],
)
def test_caches_are_wanted_back_only_if_that_lets_a_waiter_start(share, shrinking, expected):
    state = occupancy([card(ours=20_000, other=15_000)], [OURS, held("other", 0, 4000)])
    assert wanted_by_waiters([ticket("waiter", share, pool=("GPU-0",))], state, shrinking).get("GPU-0", 0) == expected


def report(at, tensors, reserved, peak_tensors=None, peak_reserved=None, pid=7, started_at=0, **more):
    figures = CardReport(tensors, reserved, peak_tensors or tensors, peak_reserved or reserved, is_capped=True)
    return ProcessReport(pid, started_at, at, {"GPU-0": figures}, **more)


class Watched:
    """An attempt with a share of 4,000 MiB, sampled once a second."""

    def __init__(self):
        self.now = 0.0
        self.usage = GpuUsage("ours", Placement(("GPU-0",), 4000), Host(gpus=(card(),)), 1024)
        self.watch = ShareWatch(self.usage)

    def sample(self, gpu_now, *figures, ledger=(OURS, OTHER), ledger_age=0, wanted=0, times=1, site=None, **more):
        """Returns whether the job must stop. `figures` are those of the guard's report, if there is one."""
        for _ in range(times):
            self.now += 1
            state = occupancy([gpu_now], ledger, **site or {})
            self.usage.sample(state.host, [report(self.now - 0.1, *figures, **more)] if figures else [], self.now, 0)
            self.watch.sample(state, self.now)
            self.watch.set_limits(state, {"GPU-0": wanted})
            must_stop = self.watch.must_stop(state, self.now, self.now - ledger_age)
        return must_stop


@pytest.fixture
def job():
    return Watched()


def test_a_job_is_stopped_only_once_it_cuts_into_a_promise(job):
    assert [job.sample(card(ours=mib)) for mib in (3000, 20_000, 21_000)] == [False, False, True]


def test_it_is_not_stopped_on_the_word_of_an_older_ledger(job):
    assert not job.sample(card(ours=30_000), ledger_age=0.5)
    assert not job.sample(card(ours=30_000), ledger=[OURS])


@pytest.mark.parametrize("intruder", [{"outside": 8000}, {"other": 24_000}])
def test_it_is_not_stopped_for_a_conflict_that_another_has_caused(job, intruder):
    ledger = [OURS, held("other", 0, 10_000), held("third", 0, 10_000)]
    job.sample(card(ours=15_000), ledger=ledger, times=10)
    assert not job.sample(card(ours=15_000, **intruder), ledger=ledger, times=10)
    assert job.sample(card(ours=15_500, **intruder), ledger=ledger)


def test_of_two_that_have_grown_only_the_one_that_grew_most_is_stopped(job):
    ledger = [OURS, held("other", 0, 4000), held("third", 0, 10_000)]
    job.sample(card(ours=9000, other=500), ledger=ledger, times=10)
    assert not job.sample(card(ours=9100, other=25_000), ledger=ledger, times=2)
    job.sample(card(ours=9100, other=500), ledger=ledger, times=10)
    assert job.sample(card(ours=25_000, other=9000), ledger=ledger)


def test_anothers_growth_takes_a_jobs_cache_but_not_what_it_was_needing(job):
    job.sample(card(ours=15_740), 8000, 15_000, times=10)
    assert not job.sample(card(ours=15_740, outside=17_000), 8000, 15_000, times=10)
    assert job.watch.limits[0].limit_mib == 8000 * 1.15 + 740


def test_a_job_beyond_its_limit_although_torch_keeps_to_the_cap_gets_a_lower_cap(job):
    ledger = [OURS, held("other", 0, 33_500)]
    assert not job.sample(card(ours=5988 + 1500), 2193, 5988, 2193, 7642, ledger=ledger, times=3)
    assert (job.watch.limits[0].limit_mib, job.watch.limits[0].overhead_mib) == (6500, 1500)
    job.sample(card(ours=5000 + 740), 2193, 5000, 2193, 7642, ledger=ledger, times=2)
    assert job.watch.limits[0].overhead_mib == 740


def test_it_is_stopped_if_it_grew_while_the_promise_was_being_made(job):
    job.sample(card(ours=3000), ledger=[OURS], times=10)
    job.sample(card(ours=30_000), ledger=[OURS])
    assert job.sample(card(ours=30_000))


def test_a_guard_gets_time_to_empty_the_cache_but_not_for_ever(job):
    assert [job.sample(card(ours=25_740), 2000, 25_000) for _ in range(6)] == [False] * 5 + [True]


def test_tensors_beyond_the_limit_get_no_time(job):
    assert job.sample(card(ours=25_740), 25_000, 25_000)


@pytest.mark.parametrize(
    ("tensors", "graphs", "wanted", "limit"),
    [
        (2193, False, 0, None),
        (2193, False, 34_000, 5744),
        (2193, False, 36_000, 4000),
        (2193, True, 34_000, None),
        (5000, False, 34_000, None),
    ],
    ids=["nobody waits", "as far as needed", "never below the share", "CUDA graphs", "more than cache"],
)
def test_giving_back(job, tensors, graphs, wanted, limit):
    job.sample(card(ours=8382), tensors, 7642, ledger=[OURS], wanted=wanted, keeps_cache=graphs, times=3)
    assert job.watch.limits[0].limit_mib == limit


def test_the_need_of_graphsage_on_an_h100(job):
    job.sample(card(ours=8384), 1000, 7642, 2193, times=3)
    assert (job.usage.peak_mib, job.usage.peak_tensors_mib, job.watch.limits[0].overhead_mib) == (8384, 2193, 742)
    assert share_for(job.usage.needed_mib) == 4352


def test_a_spike_that_no_sample_saw(job):
    job.sample(card(ours=742), 1, 2, times=3)
    job.usage.finish([report(job.now + 0.5, 0, 0, 9216, 9218, has_ended=True)], job.now + 1)
    assert (job.usage.peak_mib, job.usage.needed_mib) == (9958, 9958)


def test_a_report_that_lags_is_not_taken_for_overhead(job):
    for mib in (1000, 5000, 9000, 13_000):
        job.sample(card(ours=mib + 4000 + 740), mib, mib)
    assert job.watch.limits[0].overhead_mib == 740


def test_what_another_library_holds_counts_while_it_does(job):
    job.sample(card(ours=10_740), 1000, 1000, times=2)
    assert job.watch.limits[0].overhead_mib == 9740
    job.sample(card(ours=1740), 1000, 1000, times=2)
    assert (job.watch.limits[0].overhead_mib, job.usage.needed_mib) == (1024, 10_740)


def test_the_cache_of_a_process_that_is_exiting_is_no_need_but_a_later_program_is(job):
    job.sample(card(ours=8382), 1000, 7642, 2193, times=3)
    job.sample(card(ours=8382), 1000, 7642, 2193, has_ended=True, times=2)
    job.sample(card(ours=8382), times=3)
    assert job.usage.needed_mib == 3262
    job.sample(gpu(0, GpuProcess(9, 6000, "ours")), times=3)
    assert job.usage.needed_mib == 6000


@pytest.mark.parametrize(("second_started_at", "tensors"), [(1, 5000), (6, 3000)], ids=["together", "in turn"])
def test_the_peaks_of_processes_add_up_if_they_ran_together(job, second_started_at, tensors):
    first = report(5, 2000, 2000, has_ended=True)
    job.usage.finish([first, report(9, 3000, 3000, pid=8, started_at=second_started_at, has_ended=True)], 10)
    assert job.usage.peak_tensors_mib == tensors


def test_where_processes_are_hidden_the_guard_still_tells_the_need(job):
    job.sample(card(hidden=8382), 1000, 7642, 2193, times=3)
    assert job.usage.needed_mib == 2522 + 512


@pytest.mark.parametrize(("second_started_at", "expected"), [(5, [9000, 1000]), (20, [1000])], ids=["beside", "after"])
def test_an_oom_is_judged_by_the_processes_that_ran_beside_the_last_to_have_one(second_started_at, expected):
    def failed(mib, pid, started_at, written_at):
        card = CardReport(0, 0, mib, mib, at_oom=CardReport(mib, mib, mib, mib))
        return ProcessReport(pid, started_at, written_at, {"GPU-0": card}, has_ended=True)

    usage = Watched().usage
    usage.finish([failed(9000, 1, 0, 10), failed(1000, 2, second_started_at, 30), report(31, 5, 5, pid=3)], 32)
    assert [each.reserved_mib for each in usage.tensors["GPU-0"].at_oom] == expected
