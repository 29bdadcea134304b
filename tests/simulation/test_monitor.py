"""Shares, compute and idleness over long times, on the real supervisor."""

from contextlib import closing

import pytest

from launcher.runs.lifecycle import MAX_FREE_RETRIES
from launcher.supervisor.monitor import STALL_WARNING_AFTER_S
from launcher.values import replace
from tests.simulation.engine import CARD_MIB, Program
from tests.simulation.host import SimulatedHost
from tests.simulation.test_supervisor import ENDLESS, outcome, running

OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total capacity of 39.06 GiB "
    "of which 4.00 GiB is free. Including non-PyTorch memory, this process has 500.00 MiB memory in use."
)


@pytest.fixture
def host():
    with closing(SimulatedHost(cards=1)) as host:
        yield host


def grow(host, job, mib):
    [execution] = host.executions(job)
    execution.program = replace(execution.program, mib=mib)


def test_the_limit_follows_the_neighbours_and_is_renewed(host):
    job = running(host, ENDLESS, mib=4000)
    limits = [host.guards[job].limits[0].limit_mib]
    running(host, Program(seconds=100), mib=30_000)
    limits.append(host.guards[job].limits[0].limit_mib)
    host.run(100)
    assert [*limits, host.guards[job].limits[0].limit_mib] == [None, CARD_MIB - 30_000, None]
    host.run(100)
    assert host.clock.now - host.guards[job].renewed_at < 6


@pytest.mark.parametrize("accident", ["none", "takeover"])
def test_the_job_that_cuts_into_a_promise_is_stopped(host, accident):
    greedy, neighbour = running(host, ENDLESS, mib=4000), running(host, Program(seconds=100), mib=30_000)
    grow(host, greedy, 9000)
    host.run(10)
    assert host.record(greedy).state == "running"
    if accident == "takeover":
        host.kill(greedy)
    grow(host, greedy, 35_000)
    host.recover()
    host.run_to_the_end()
    assert [outcome(host, job) for job in (greedy, neighbour)] == [("failed", 1, "over_share"), ("succeeded", 0, None)]
    assert f"promised to {neighbour}" in host.record(greedy).diagnosis.hint


def guarded(host, **keys):
    job = running(host, Program(1000, mib=3000, cores=1), mib=4000, **keys)
    host.guards[job].tensors_mib = 2260
    host.run(70)
    return job


def samples_in(host, job, seconds):
    before = host.guards[job].reads
    host.run(seconds)
    return pytest.approx(host.guards[job].reads - before, abs=1)


@pytest.mark.parametrize(
    ("keys", "tensors_mib", "mib", "samples"),
    [
        ({}, 2260, 3000, 4),
        ({}, None, 3000, 20),
        ({}, 5260, 6000, 20),
        ({"idle_timeout": 300}, 2260, 3000, 20),
    ],
    ids=["steady", "its guard is silent", "beyond its share", "may be stopped as idle"],
)
def test_only_a_steady_job_that_its_guard_holds_is_sampled_less_often(host, keys, tensors_mib, mib, samples):
    job = guarded(host, **keys)
    host.guards[job].tensors_mib = tensors_mib
    grow(host, job, mib)
    host.run(10)
    assert samples_in(host, job, 20) == samples


def test_a_change_on_the_card_brings_back_frequent_samples(host):
    job = guarded(host)
    host.cards.outsider_mib = 1000
    host.run(5)
    assert samples_in(host, job, 5) == 5


def test_a_steady_job_is_limited_at_once_when_it_gets_a_neighbour_and_stopped_when_it_outgrows_that(host):
    job = guarded(host)
    running(host, Program(100), mib=30_000)
    host.run(0.2)
    assert host.guards[job].limits[0].limit_mib == CARD_MIB - 30_000
    host.run(20)
    assert host.clock.now - host.guards[job].renewed_at < 6
    grow(host, job, 35_000)
    host.run(10)
    assert outcome(host, job) == ("failed", 1, "over_share")


def test_a_steady_job_that_stops_working_is_seen_to_be_idle(host):
    job = running(host, Program(1000, mib=3000, busy_percent=50), mib=4000)
    host.guards[job].tensors_mib = 2260
    host.run(200)
    assert host.activities[job].idle_since is None
    [execution] = host.executions(job)
    execution.program, stopped_at = replace(execution.program, busy_percent=0), host.clock.now
    host.run(60)
    assert 0 <= host.activities[job].idle_since - stopped_at <= 20


def test_a_victim_that_fails_between_two_samples_is_tried_again_and_the_culprit_pays(host):
    greedy = running(host, ENDLESS, mib=4000)
    host.run(100)
    victim = running(host, Program(10, 1, OUT_OF_MEMORY), Program(), mib=30_000)
    host.run(20, until=lambda: host.executions(victim)[0].finished_at)
    grow(host, greedy, 35_000)
    host.run_to_the_end()
    assert [outcome(host, job) for job in (greedy, victim)] == [("failed", 1, "over_share"), ("succeeded", 0, None)]
    assert "holding 34.2 GiB with a share of 3.9 GiB" in host.record(victim).attempt_results[0].diagnosis.hint


@pytest.mark.parametrize(
    ("said", "outsider_mib"),
    [("RuntimeError: CUDA error: out of memory", 0), (OUT_OF_MEMORY, 28_000)],
    ids=["nobody", "an outsider"],
)
def test_a_harmlessly_overgrown_job_does_not_pay_for_what_it_has_not_caused(host, said, outsider_mib):
    harmless = running(host, Program(200, mib=9000), mib=4000)
    other = running(host, Program(20, 1, said), mib=30_000)
    host.run(10)
    host.cards.outsider_mib = outsider_mib
    host.run_to_the_end()
    assert (outcome(host, harmless), host.record(other).attempts) == (("succeeded", 0, None), 1)
    assert ("not started through launch" in host.record(other).diagnosis.hint) == bool(outsider_mib)


def test_the_victim_blames_the_job_that_grew_and_not_the_largest(host):
    steady, greedy = running(host, Program(300, mib=14_000), mib=2000), running(host, ENDLESS, mib=2000)
    victim = running(host, Program(100, 1, OUT_OF_MEMORY), Program(), mib=22_000)
    host.run(200, until=lambda: host.executions(victim)[0].finished_at)
    grow(host, greedy, 10_000)
    host.run_to_the_end()
    assert [host.record(job).state for job in (steady, greedy, victim)] == ["succeeded", "failed", "succeeded"]


def test_a_takeover_does_not_stop_a_job_that_has_not_grown(host):
    job = running(host, Program(200, mib=9000), mib=4000)
    running(host, Program(200), mib=30_000)
    host.run(10)
    host.cards.outsider_mib = 3000
    host.run(20)
    host.kill(job)
    host.recover()
    host.run_to_the_end()
    assert outcome(host, job) == ("succeeded", 0, None)


def test_a_light_sweep_fills_its_own_card_soon_although_it_waits_for_another():
    with closing(SimulatedHost(cards=2)) as host:
        host.is_watched = True
        running(host, ENDLESS)
        sweep = host.submit(Program(100, busy_percent=14), runs=2, mib=1000)
        host.run(6)
        assert host.executions(f"{sweep}-2")


def test_a_jump_of_the_clock_does_not_make_a_working_job_idle(host):
    job = running(host, Program(1000, cores=1), count=0, idle_timeout=300)
    host.run(100)
    host.clock.time = lambda: host.clock.now + 3600
    host.run_to_the_end()
    assert outcome(host, job) == ("succeeded", 0, None)


def test_free_retries_have_an_end(host):
    running(host, ENDLESS, mib=4000)
    victim = host.submit(Program(1, 1, OUT_OF_MEMORY), mib=30_000)
    host.run(100)
    assert (outcome(host, victim), host.record(victim).attempts) == (("failed", 1, "cuda_oom"), 1 + MAX_FREE_RETRIES)


def test_a_job_that_asks_for_more_than_its_share_gets_no_free_retry(host):
    running(host, ENDLESS, mib=4000)
    job = host.submit(Program(1, 1, OUT_OF_MEMORY), mib=10_000)
    host.run(100)
    assert (outcome(host, job), host.record(job).attempts) == (("failed", 1, "cuda_oom"), 1)


@pytest.mark.parametrize(
    ("program", "keys", "at_once"),
    [
        (Program(30, busy_percent=98), {}, 2),
        (Program(30, busy_percent=98), {"parallel": 6}, 6),
        (Program(30, busy_percent=14), {}, 6),
        (Program(30), {}, 6),
        (Program(300, cores=1), {}, 6),
    ],
    ids=["busy", "busy with parallel", "light", "asleep", "on the CPU"],
)
def test_a_sweep_does_not_stack_runs_that_each_fill_a_card(program, keys, at_once):
    with closing(SimulatedHost(cards=2)) as host:
        sweep = host.submit(program, runs=6, mib=1000, **keys)
        host.run_to_the_end()
        spans = [(each.started_at, each.finished_at) for each in host.engine.executions]
        assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == at_once
        assert host.record(sweep).state == "succeeded"


@pytest.mark.parametrize(("busy_percent", "at_once"), [(98, 1), (14, 3)])
def test_a_sweep_beside_a_busy_job_stacks_only_once_it_is_seen_to_be_light(host, busy_percent, at_once):
    running(host, Program(50, busy_percent=98), mib=1000)
    host.submit(Program(100, busy_percent=busy_percent), runs=3, mib=1000)
    host.run(45)
    assert len(host.engine.running()) == 2
    host.run(20)
    assert len(host.engine.running()) == at_once


def test_a_sweep_that_keeps_apart_says_so_and_holds_no_other_job_back(host):
    sweep = running(host, Program(100, busy_percent=98), runs=2, mib=1000)
    host.run(10)
    assert "`parallel` would stack them" in host.record(sweep).waiting_for
    running(host, Program(10, busy_percent=98), mib=1000)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (Program(1000), ("timed_out", 124, "stalled")),
        (Program(1000, cores=0.01), ("timed_out", 124, "stalled")),
        (Program(1000, cores=0.5), ("succeeded", 0, None)),
        (Program(1000, busy_percent=3), ("succeeded", 0, None)),
    ],
)
def test_idle_timeout(host, program, expected):
    job = host.submit(program, idle_timeout=300, retries=1)
    host.run_to_the_end()
    assert outcome(host, job) == expected
    assert host.record(job).finished_at - host.record(job).started_at >= 300


@pytest.mark.parametrize("unknown", ["shared card", "hung driver", "frozen engine"])
def test_a_job_of_which_it_cannot_be_known_is_not_idle(host, unknown):
    job = running(host, Program(400), mib=1000, idle_timeout=120)
    if unknown == "shared card":
        running(host, Program(400, busy_percent=14), mib=1000)
    elif unknown == "hung driver":
        host.cards.hung_until = host.clock.now + 350
    else:
        host.engine.freeze(350)
    host.run_to_the_end()
    assert outcome(host, job) == ("succeeded", 0, None)


@pytest.mark.parametrize(("idle_timeout", "warnings"), [(None, 1), (0, 0)])
def test_a_long_stall_gets_a_warning_and_no_more(host, idle_timeout, warnings):
    job = host.submit(Program(STALL_WARNING_AFTER_S + 100), idle_timeout=idle_timeout)
    host.run_to_the_end()
    assert outcome(host, job) == ("succeeded", 0, None)
    assert sum("`idle_timeout` stops such a job" in each for each in host.record(job).warnings) == warnings


@pytest.mark.parametrize(
    ("program", "is_warned"),
    [
        (Program(10, cores=1), True),
        (Program(10, cores=1, busy_percent=5), False),
        (Program(10, cores=1, mib=5000), False),
        (Program(10), False),
    ],
)
def test_the_warning_for_a_job_that_only_opened_a_context(host, program, is_warned):
    job = host.submit(program)
    host.run_to_the_end()
    assert any("computed on the CPU" in each for each in host.record(job).warnings) == is_warned
