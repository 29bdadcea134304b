"""One fault at a time, where the result can be stated exactly."""

from contextlib import closing

import pytest

from launcher.job import DEFAULT_IMAGE
from launcher.runs.lifecycle import MAX_FALSE_STARTS
from launcher.runs.record import HoldReason, Phase
from launcher.runtime.interface import LocalImage
from launcher.values import replace
from tests.simulation.engine import Program
from tests.simulation.host import SimulatedHost

HOUR, DAY = 3600, 24 * 3600
TOO_NEW = LocalImage("sha256:new", "sha256:new", {"NVIDIA_REQUIRE_CUDA": "cuda>=99.0"})
LONG = Program(seconds=100)
ENDLESS = Program(seconds=100 * DAY)


@pytest.fixture
def host():
    with closing(SimulatedHost(cards=1)) as host:
        yield host


def outcome(host, run_id):
    record = host.record(run_id)
    return record.state, record.exit_code, record.diagnosis and record.diagnosis.cause


def running(host, *programs, **keys):
    job = host.submit(*programs or [LONG], **keys)
    host.run(1)
    assert host.record(job).phase is Phase.RUNNING
    return job


def waiting(host, *programs, **keys):
    job = host.submit(*programs, **keys)
    host.run(1)
    assert host.record(job).phase is Phase.QUEUED
    return job


@pytest.mark.parametrize(
    ("accident", "expected"),
    [
        (lambda host: host.engine.restart(), ("failed", 143, "engine_restart")),
        (lambda host: host.engine.send_stop(host.engine.running()[0], 5), ("failed", 143, "stopped_outside")),
        (lambda host: host.reboot(), ("failed", 143, "engine_restart")),
        (lambda host: host.reboot(power_cut=True), ("failed", 255, "engine_restart")),
        (lambda host: host.engine.delete(host.engine.running()[0]), ("lost", 125, None)),
    ],
    ids=["engine restart", "docker stop", "reboot", "power cut", "docker rm"],
)
def test_a_job_that_answers_sigterm_with_0_has_not_succeeded_and_its_dependant_is_skipped(host, accident, expected):
    job = running(host)
    dependant = host.submit(after=[job])
    accident(host)
    host.recover()
    host.run_to_the_end()
    assert (outcome(host, job), host.record(dependant).state) == (expected, "skipped")


@pytest.mark.parametrize(
    "accident",
    [
        lambda host: None,
        lambda host: host.reboot(),
        lambda host: host.engine.delete(host.engine.executions[0]),
    ],
    ids=["nothing", "a reboot", "docker rm"],
)
def test_a_job_that_ends_without_a_supervisor_has_succeeded_whatever_happens_afterwards(host, accident):
    job = running(host, Program(seconds=HOUR), retries=1)
    host.kill(job)
    host.run(2 * HOUR)
    accident(host)
    host.recover()
    assert (outcome(host, job), len(host.executions(job))) == (("succeeded", 0, None), 1)


def test_after_a_reboot_the_queue_goes_on_in_order(host):
    first = running(host, LONG, Program(), retries=1)
    later = [waiting(host), waiting(host, runs=2), waiting(host)]
    host.reboot()
    host.recover()
    host.run_to_the_end()
    order = [each.run_id for each in host.engine.executions]
    assert order == [first, first, later[0], f"{later[1]}-1", f"{later[1]}-2", later[2]]
    assert {job.state for job in host.jobs()} == {"succeeded"}


def test_a_sweep_of_200_runs_outlives_its_supervisor(host):
    sweep = running(host, Program(seconds=2), runs=200)
    host.kill(sweep)
    host.recover()
    host.run_to_the_end()
    assert [(run.state, run.attempts) for run in host.record(sweep).runs] == [("succeeded", 1)] * 200


TYPO = Program(code=1, output="NameError: name 'modle' is not defined\n")
MODELS_BY_SEEDS = {"model": ("gcn", "gat", "gin", "sage"), "seed": tuple("0123456789")}


def test_a_sweep_that_can_only_fail_tries_each_model_once_and_skips_the_rest(host):
    sweep = host.submit(TYPO, runs=40, sweep=MODELS_BY_SEEDS)
    host.run_to_the_end()
    record = host.record(sweep)
    tried = [run.parameters["model"] for run in record.runs if run.state == "failed"]
    assert set(tried) == set(MODELS_BY_SEEDS["model"])
    assert len(tried) <= 6  # The next run may take the card before the last one is judged.
    assert (sum(run.state == "skipped" for run in record.runs), record.exit_code) == (40 - len(tried), 1)
    assert sum("fail_fast: false" in warning for warning in record.warnings) == 1


def test_without_fail_fast_every_run_is_tried(host):
    sweep = host.submit(TYPO, runs=40, sweep=MODELS_BY_SEEDS, fail_fast=False)
    host.run_to_the_end()
    assert {run.state for run in host.record(sweep).runs} == {"failed"}


def test_runs_are_held_while_their_secrets_are_unset_and_running_ones_are_followed(host):
    sweep = running(host, Program(seconds=5), runs=2, secrets=("TOKEN",))
    host.kill(sweep)
    host.environment = set()
    host.recover()
    host.run(60)
    held = host.record(sweep)
    assert [(run.state, run.phase) for run in held.runs] == [("succeeded", "finished"), ("queued", "held")]
    assert (held.phase, held.hold_reason, host.tickets) == (Phase.HELD, HoldReason.SECRETS_UNSET, {})
    assert "export TOKEN" in held.waiting_for
    host.environment = {"TOKEN"}
    host.recover(release_held=True)
    host.run_to_the_end()
    assert host.record(sweep).state == "succeeded"


def test_after_a_day_without_a_supervisor_a_run_is_held_until_it_is_recovered_on_purpose(host):
    blocker, job = running(host), waiting(host)
    host.kill(job)
    host.run(DAY + 60)
    for _ in range(2):  # The second supervisor finds a fresh heartbeat.
        host.recover()
        host.run(60)
        assert (host.record(job).hold_reason, host.executions(job)) == (HoldReason.UNATTENDED, [])
    host.recover(release_held=True)
    host.run_to_the_end()
    assert [host.record(each).state for each in (blocker, job)] == ["succeeded"] * 2


@pytest.mark.parametrize("is_held", [False, True])
def test_the_wait_limit_keeps_counting_without_a_supervisor(host, is_held):
    running(host, Program(seconds=5))
    job = waiting(host, wait=60, secrets=("TOKEN",))
    host.kill(job)
    host.environment = set() if is_held else {"TOKEN"}
    host.run(30 if is_held else 90)
    host.recover()
    host.run_to_the_end(31)
    assert (outcome(host, job), host.executions(job)) == (("failed", 75, None), [])


def test_a_tied_job_that_has_lost_its_supervisor_is_cancelled(host):
    jobs = running(host, tied=True), waiting(host, tied=True)
    for job in jobs:
        host.kill(job)
    host.recover()
    host.run_to_the_end()
    assert [outcome(host, job) for job in jobs] == [("cancelled", 143, None)] * 2


def test_a_cancel_outlives_the_supervisor(host):
    running(host)
    job = waiting(host)
    host.cancel(job)
    host.kill(job)
    host.recover()
    assert (host.record(job).state, host.executions(job)) == ("cancelled", [])


def test_a_waiting_run_of_version_0_1_is_lost(host):
    running(host)
    job = waiting(host)
    host.kill(job)
    host.saved[job] = replace(host.saved[job], recovery=None)
    host.recover()
    assert outcome(host, job) == ("lost", 125, None)


def hang_the_driver(host):
    host.cards.hung_until = host.clock.now + DAY


def fill_the_disk(host):
    host.disk_full_until = host.clock.now + 10


def slow_down_git(host):
    host.git_takes = 40


@pytest.mark.parametrize("fault", [hang_the_driver, fill_the_disk, slow_down_git])
def test_a_cancel_and_a_time_limit_wait_for_nothing_but_the_engine(fault):
    with closing(SimulatedHost(cards=2)) as host:
        blockers = [running(host, Program(seconds=4)) for _ in range(2)]
        if fault is slow_down_git:
            fault(host)
        limited, cancelled = waiting(host, ENDLESS, timeout=5), waiting(host, ENDLESS)
        host.run(5, until=lambda: host.record(cancelled).phase is Phase.RUNNING)
        fault(host)
        asked_at = host.clock.now
        host.cancel(cancelled)
        host.run_to_the_end(30)
        (first,), (second,) = host.executions(limited), host.executions(cancelled)
        assert first.finished_at - first.started_at == pytest.approx(5, abs=0.3)
        assert second.finished_at - asked_at < 0.3
        states = [host.record(job).state for job in (*blockers, limited, cancelled)]
        assert states == ["succeeded", "succeeded", "timed_out", "cancelled"]


@pytest.mark.parametrize("fault", [hang_the_driver, lambda host: host.engine.freeze(HOUR)], ids=["driver", "engine"])
def test_a_waiting_job_is_cancelled_at_once_whatever_hangs(host, fault):
    running(host)
    job = waiting(host)
    fault(host)
    host.run(5)
    host.cancel(job)
    host.run(1)
    assert (host.record(job).state, host.record(job).supervisor_pid, host.tickets) == ("cancelled", None, {})


def test_a_waiting_job_outlasts_a_hung_driver_and_says_what_it_waits_for(host):
    running(host, Program(seconds=5))
    job = waiting(host)
    host.cards.hung_until = host.clock.now + HOUR
    host.run(60)
    assert "NVIDIA driver" in host.record(job).waiting_for
    host.run_to_the_end(2 * HOUR)
    assert host.record(job).state == "succeeded"


def test_a_cancel_under_a_frozen_engine_is_not_recorded_before_the_job_has_stopped(host):
    job = running(host, ENDLESS)
    host.engine.freeze(600)
    host.cancel(job)
    host.run(590)
    assert host.record(job).phase is Phase.STOPPING
    host.run_to_the_end()
    assert (host.record(job).state, host.executions(job)[0].sigterms) == ("cancelled", 1)


def test_a_cancel_does_not_wait_for_an_engine_that_is_down_and_a_successor_cleans_up(host):
    job = running(host)
    host.engine.restart(downtime=HOUR)
    host.cancel(job)
    host.run_to_the_end(10)
    assert (host.record(job).state, len(host.engine.by_id)) == ("cancelled", 1)
    host.run(HOUR)
    host.recover()
    host.run_to_the_end()
    assert (host.record(job).supervisor_pid, host.engine.by_id) == (None, {})


@pytest.mark.parametrize(("errors", "expected"), [(MAX_FALSE_STARTS - 1, "succeeded"), (MAX_FALSE_STARTS, "failed")])
def test_false_starts_are_queued_again_logged_and_bounded(host, errors, expected):
    host.engine.start_errors = ["ttrpc: closed"] * errors
    job = host.submit()
    host.run_to_the_end()
    assert (host.record(job).state, host.record(job).attempts) == (expected, 1)
    assert sum("queued again" in message for message in host.logs[job].messages) == MAX_FALSE_STARTS - 1


def test_a_start_that_can_never_work_is_not_tried_again(host):
    host.engine.start_errors = ['could not select device driver "" with capabilities: [[gpu]]'] * 2
    job = host.submit()
    host.run_to_the_end()
    assert (outcome(host, job), len(host.engine.executions)) == (("failed", 69, "toolkit_missing"), 1)


def test_an_exception_in_the_following_thread_is_logged_and_harms_no_container(host, caplog):
    host.engine.follow_errors = [ZeroDivisionError("a bug")] * 3
    job = host.submit(Program(seconds=10))
    host.run_to_the_end()
    assert (outcome(host, job), host.executions(job)[0].ended_by) == (("succeeded", 0, None), "program")
    assert "ZeroDivisionError: a bug" in caplog.text


def test_a_container_stays_until_its_result_is_saved(host):
    job = running(host, Program(seconds=2, code=3))
    host.disk_full_until = host.clock.now + HOUR
    host.run_to_the_end(60)
    assert (host.record(job).state, len(host.engine.by_id)) == ("running", 1)
    host.run(HOUR)
    host.recover()
    host.run_to_the_end()
    assert (outcome(host, job), host.engine.by_id) == (("failed", 3, None), {})


def test_an_overgrown_job_is_stopped_and_tried_again_with_a_larger_share_even_by_a_successor():
    with closing(SimulatedHost(cards=1, stop_overgrown=True)) as host:
        blocker = running(host, Program(seconds=20), mib=30_000)
        job = host.submit(Program(seconds=5, mib=9500), mib=1000, retries=1)
        host.run(5, until=lambda: host.record(job).attempt_results)
        host.kill(job)
        host.recover()
        host.run_to_the_end()
        assert [each.reservation.placement.share_mib for each in host.executions(job)] == [1000, 11_008]
        assert [result.diagnosis and result.diagnosis.cause for result in host.record(job).attempt_results] == [
            "over_share",
            None,
        ]
        assert [host.record(each).state for each in (blocker, job)] == ["succeeded"] * 2


def test_a_cancel_that_comes_after_a_sweeps_last_run_changes_nothing(host):
    sweep = running(host, Program(seconds=2), runs=2, mib=1000, parallel=2)
    host.kill(sweep)
    host.run(60)
    host.cancel(sweep)
    host.recover()
    assert (outcome(host, sweep), host.record(sweep).stopping) == (("succeeded", 0, None), None)


def test_a_successor_keeps_to_the_prepared_image_whatever_its_name_means_by_then(host):
    sweep = running(host, Program(seconds=2), runs=2)
    host.kill(sweep)
    host.engine.images[DEFAULT_IMAGE] = TOO_NEW
    host.recover()
    host.run_to_the_end()
    assert host.record(sweep).state == "succeeded"


def test_a_retry_after_a_failed_preparation_does_not_wait_for_ever(host):
    sweep = running(host, Program(20, 1, "OSError: [Errno 98] Address already in use"), runs=2, retries=1)
    host.kill(sweep)
    host.engine.images = {DEFAULT_IMAGE: TOO_NEW}
    host.recover()
    host.run_to_the_end()
    assert [run.exit_code for run in host.record(sweep).runs] == [78, 78]


def test_recover_with_the_secrets_also_serves_a_retry_that_is_still_to_come(host):
    job = running(host, LONG, Program(), retries=1, secrets=("TOKEN",))
    host.kill(job)
    for host.environment in (set(), {"TOKEN"}):
        host.recover(release_held=True)
    host.engine.restart()
    host.run_to_the_end()
    assert (host.record(job).state, host.record(job).attempts) == ("succeeded", 2)


def test_a_waiting_notebook_is_cancelled_since_its_token_is_gone(host):
    running(host)
    notebook = waiting(host, session="notebook", secrets=("JUPYTER_TOKEN",))
    host.kill(notebook)
    host.recover()
    assert host.record(notebook).state == "cancelled"


def test_a_supervisor_that_is_told_to_leave_changes_nothing(host):
    job = running(host, Program(seconds=10))
    _, loop, supervisor = host.supervisors[job]
    loop.call_soon_threadsafe(supervisor.leave)
    host.run_to_the_end(1)
    assert (host.record(job).state, len(host.engine.running())) == ("running", 1)
