"""Holds, updates, suspension and preemption on the real supervisor, with its death at every step."""

from contextlib import closing

import pytest

from launcher.job import Gpus
from launcher.runs.record import Phase
from launcher.values import replace
from tests.simulation.engine import CARD_MIB, Program
from tests.simulation.host import Cards, Disk, QueueFolder, SimulatedHost
from tests.simulation.test_supervisor import DAY, ENDLESS, outcome, running, waiting

DRIVER = "580.178.04"


@pytest.fixture
def host():
    with closing(SimulatedHost(cards=1, driver=DRIVER)) as host:
        yield host


def start_order(host):
    return [each.run_id for each in host.engine.executions if each.started_at]


def test_a_held_job_has_no_ticket_stays_held_under_a_new_supervisor_and_keeps_its_place(host):
    blocker, first, second, third = running(host), waiting(host), waiting(host, Program(50)), waiting(host)
    assert host.steer("hold", first) is None
    host.kill(first)
    host.recover(release_held=True)
    host.run(120)
    assert (host.record(first).phase, list(host.tickets)) == (Phase.HELD, [third])
    host.steer("release", first)
    host.run_to_the_end()
    assert start_order(host) == [blocker, second, first, third]


def test_an_update_outlives_the_supervisor(host):
    running(host, ENDLESS, mib=30_000)
    job = waiting(host, mib=20_000)
    host.change("update", job, gpus=Gpus(1, 5000))
    host.kill(job)
    host.recover()
    host.run(30)
    assert (host.record(job).state, host.executions(job)[0].reservation.placement.share_mib) == ("succeeded", 5000)


def test_one_run_of_a_sweep_can_go_first_and_another_be_held(host):
    sweep = running(host, Program(10), runs=4)
    host.steer("update", f"{sweep}-4", priority=1), host.steer("hold", f"{sweep}-2")
    host.run(100)
    assert (start_order(host), host.record(sweep).phase) == ([f"{sweep}-{n}" for n in (1, 4, 3)], Phase.HELD)


@pytest.mark.parametrize("action", ["suspend", "resume"])
@pytest.mark.parametrize("tenths", range(12))
def test_a_suspended_job_survives_its_supervisors_death_at_any_step(host, action, tenths):
    job = running(host, Program(100))
    if action == "resume":
        host.steer("suspend", job)
    host.change(action, job)
    other = host.submit(Program(5))
    host.run(tenths / 10 + (action == "resume") * 0.01)
    host.kill(job)
    host.run(2)
    host.recover()
    host.run(20)
    assert host.record(job).phase is (Phase.SUSPENDED if action == "suspend" else Phase.RUNNING)
    host.steer("resume", job)
    host.run_to_the_end()
    assert [outcome(host, each) for each in (job, other)] == [("succeeded", 0, None)] * 2
    assert (len(host.executions(job)), host.engine.most_promised_mib, host.suspended) == (1, CARD_MIB, {})


def test_a_suspended_job_goes_on_only_when_its_card_really_has_room(host):
    job = running(host, Program(100, mib=9000), mib=4000)
    host.steer("suspend", job)
    host.cards.outsider_mib = CARD_MIB - 8000
    host.steer("resume", job)
    host.run(60)
    assert (host.record(job).phase, host.executions(job)[0].is_checkpointed) == (Phase.SUSPENDED, True)
    host.cards.outsider_mib = 0
    host.run_to_the_end()
    assert outcome(host, job) == ("succeeded", 0, None)


def test_a_job_that_the_driver_will_not_save_runs_on(host):
    job = running(host)
    host.engine.checkpoint_answers = ["refused no"]
    assert "runs on unharmed" in host.steer("suspend", job).hint
    host.run_to_the_end()
    assert (outcome(host, job), host.executions(job)[0].suspensions) == (("succeeded", 0, None), 0)


@pytest.mark.parametrize(
    ("preemptible", "expected"), [(False, ("failed", 137, "checkpoint_failed")), (True, ("succeeded", 0, None))]
)
def test_a_failed_restore_ends_the_attempt_and_a_preemptible_job_gets_another(host, preemptible, expected):
    job = running(host, preemptible=preemptible)
    host.steer("suspend", job)
    host.engine.checkpoint_answers = ["broken no"]
    host.steer("resume", job)
    host.run_to_the_end()
    assert outcome(host, job) == expected


@pytest.mark.parametrize(("preemptible", "state"), [(False, "timed_out"), (True, "succeeded")])
def test_the_time_limit_runs_on_during_a_suspension_unless_the_job_is_preemptible(host, preemptible, state):
    job = running(host, Program(100), timeout=200, preemptible=preemptible)
    host.steer("suspend", job)
    host.run(1000)
    host.change("resume", job)
    host.run_to_the_end()
    assert host.record(job).state == state


def launch_beside(host):
    """Any launcher that places a job ends the reservations that have expired."""
    host.submit(Program(1), count=0)
    host.run(5)


@pytest.mark.parametrize("suspended_for", [0, 1000])
def test_a_preemptible_job_without_a_supervisor_has_its_time_limit_less_any_suspension(host, suspended_for):
    job = running(host, ENDLESS, timeout=200, preemptible=True)
    if suspended_for:
        host.steer("suspend", job)
        host.run(suspended_for)
        host.steer("resume", job)
    host.run(30)
    host.kill(job)
    host.run(150)
    launch_beside(host)
    assert host.executions(job)[0].finished_at is None
    host.run(60)
    launch_beside(host)
    assert host.executions(job)[0].finished_at is not None
    host.recover()
    host.run_to_the_end()
    assert (host.record(job).state, host.record(job).attempts, host.deadlines) == ("timed_out", 1, {})


def test_a_suspended_preemptible_job_without_a_supervisor_is_not_killed_at_its_time_limit(host):
    job = running(host, Program(100), timeout=200, preemptible=True)
    host.steer("suspend", job)
    host.kill(job)
    host.run(1000)
    launch_beside(host)
    host.recover()
    host.change("resume", job)
    host.run_to_the_end()
    assert (host.record(job).state, host.record(job).attempts) == ("succeeded", 1)


@pytest.mark.parametrize(("driver", "attempts"), [(DRIVER, 1), ("535.129.03", 3)], ids=["suspended", "stopped"])
def test_a_preemptible_job_gives_way_in_seconds_again_and_again_without_retries(driver, attempts):
    with closing(SimulatedHost(cards=1, driver=driver)) as host:
        job = running(host, Program(100), preemptible=True)
        for _ in range(2):
            urgent = host.submit(Program(10))
            host.run(5)
            assert host.record(urgent).state == "running"
            host.run(20)
        host.run_to_the_end()
        assert (outcome(host, job), host.record(job).attempts) == (("succeeded", 0, None), attempts)


@pytest.mark.parametrize(
    ("program", "after", "phase"),
    [
        (Program(DAY), 600, Phase.SUSPENDED),
        (Program(DAY), None, Phase.RUNNING),
        (Program(DAY, cores=1), 600, Phase.RUNNING),
    ],
    ids=["idle", "off by default", "at work"],
)
def test_the_site_suspends_an_idle_job_only_for_a_waiter_and_its_owner_resumes_it(program, after, phase):
    with closing(SimulatedHost(cards=1, driver=DRIVER, suspend_idle_after=after)) as host:
        job = running(host, program)
        host.run(1000)
        host.wake_all()
        host.run(10)
        assert host.record(job).phase is Phase.RUNNING
        other = waiting(host)
        host.wake_all()
        host.run(100)
        assert (host.record(job).phase, host.record(other).active) == (phase, phase is Phase.RUNNING)
        assert any("launch resume" in each for each in host.record(job).warnings) == (phase is Phase.SUSPENDED)


def test_usage_counts_a_share_as_its_part_once_across_a_takeover_and_not_while_suspended(host):
    job = running(host, Program(1000, cores=1), mib=CARD_MIB // 4)
    host.run(300)
    host.kill(job)
    host.run(100)
    host.recover()
    host.steer("suspend", job)
    host.run(5000)
    host.steer("resume", job)
    host.run_to_the_end()
    runs, gpu_s, idle_s = map(sum, zip(*host.usage, strict=True))
    assert (runs, gpu_s, idle_s) == (1, pytest.approx(250, abs=3), 0)


def test_no_card_is_held_for_a_job_that_needs_a_suspended_jobs_cores(host):
    job = running(host, Program(100), cpus=8)
    host.steer("suspend", job)
    other = waiting(host, cpus=1, user="bob")
    assert f"the suspended job {job}" in host.record(other).waiting_for
    host.steer("resume", job)
    host.run_to_the_end()
    assert start_order(host) == [job, other]


@pytest.mark.parametrize(("leave", "come_back"), [("hold", "release"), ("suspend", "resume")])
def test_a_latest_start_holds_against_an_older_job_of_the_same_user_that_comes_back(host, leave, come_back):
    host.cards.outsider_mib = 2000 * (leave == "hold")
    older = host.submit(Program(600))
    host.run(1)
    host.steer(leave, older)
    host.cards.outsider_mib = 0
    running(host, Program(90), timeout=100, user="bob")
    job = waiting(host)
    starts_by = host.tickets[job][0].starts_by
    host.steer(come_back, older)
    host.run_to_the_end()
    assert host.record(job).started_at < starts_by


def test_a_latest_start_holds_against_the_next_run_of_an_older_sweep():
    with closing(SimulatedHost(cards=2)) as host:
        running(host, Program(500), timeout=510, user="bob")
        running(host, Program(400), timeout=450, runs=4, parallel=1)
        job = waiting(host, count=2)
        starts_by = host.tickets[job][0].starts_by
        host.run_to_the_end()
        assert host.record(job).started_at < starts_by


@pytest.mark.parametrize(("cores", "is_stopped"), [(1, False), (8, True)])
def test_a_preemptible_job_is_stopped_only_if_its_cores_are_needed(host, cores, is_stopped):
    job = running(host, Program(100), preemptible=True, cpus=1)
    host.submit(cpus=cores, user="bob")
    host.run_to_the_end()
    assert (host.record(job).state, host.record(job).attempts > 1) == ("succeeded", is_stopped)


def test_a_preemptible_job_that_was_stopped_long_before_its_takeover_runs_again(host):
    job = running(host, Program(100), preemptible=True)
    host.kill(job)
    host.engine.send_stop(host.engine.running()[0], 5)
    host.run(10)
    host.recover()
    host.run_to_the_end()
    assert (host.record(job).state, host.record(job).preemptions) == ("succeeded", 1)


def test_an_update_of_one_run_counts_for_that_run_alone():
    with closing(SimulatedHost(cards=4)) as host:
        theirs = running(host, ENDLESS, preemptible=True, runs=4, user="bob")
        sweep = host.submit(Program(100), runs=4, preemptible=True)
        host.steer("update", f"{sweep}-3", preemptible=False)
        host.run(40)
        assert [run.state for run in host.record(sweep).runs] == ["queued", "queued", "running", "queued"]
        assert sum(run.preemptions for run in host.record(theirs).runs) == 1


def test_a_refused_suspension_leaves_a_sweeps_holds_as_they_were_and_a_released_run_has_its_place():
    with closing(SimulatedHost(cards=1)) as host:
        sweep = running(host, Program(100), runs=4)
        host.steer("hold", f"{sweep}-2")
        assert host.steer("suspend", sweep).kind == "not_suspended"
        assert [run.phase for run in host.record(sweep).runs] == ["running", "held", "queued", "queued"]
        host.steer("release", f"{sweep}-2")
        host.run_to_the_end()
        assert start_order(host) == [f"{sweep}-{number}" for number in (1, 2, 3, 4)]


def test_a_job_that_nearly_fills_its_share_resumes_beside_its_neighbour(host):
    job = running(host, Program(100, mib=CARD_MIB // 2 - 100), mib=CARD_MIB // 2)
    running(host, ENDLESS, mib=CARD_MIB // 2, user="bob")
    host.steer("suspend", job), host.steer("resume", job)
    host.run(300)
    assert host.record(job).state == "succeeded"


def test_our_own_stop_is_not_blamed_on_an_outsider_when_the_engine_notices_an_exit_late():
    with closing(SimulatedHost(cards=1)) as host:
        job = running(host, Program(100), preemptible=True)
        host.run(10)
        host.engine.exit_lag_s = 2
        host.submit(Program(10))
        host.run_to_the_end()
        assert (outcome(host, job), host.record(job).preemptions) == (("succeeded", 0, None), 1)


@pytest.mark.parametrize("has_successor", [False, True])
def test_a_run_reserves_what_its_record_says_after_updates_of_itself_and_of_its_sweep(host, has_successor):
    running(host, Program(20))
    sweep = waiting(host, runs=2, mib=4000)
    host.steer("update", f"{sweep}-1", gpus=Gpus(1, 38_000)), host.steer("update", sweep, ram_mib=200)
    if has_successor:
        host.kill(sweep)
        host.recover()
    host.run_to_the_end()
    placements = [host.executions(run.id)[0].reservation.placement for run in host.record(sweep).runs]
    assert [(each.share_mib, each.ram_mib) for each in placements] == [(38_000, 200), (4000, 200)]


def test_a_forced_cancel_kills_one_run_of_a_sweep_at_once(host):
    sweep = running(host, Program(DAY, code_on_sigterm=None), runs=2, stop_grace=600)
    host.cancel(f"{sweep}-1")
    host.run(5)
    host.cancel(f"{sweep}-1", force=True)
    host.run(1)
    assert [run.state for run in host.record(sweep).runs] == ["cancelled", "running"]


def test_a_job_is_cancelled_while_the_shared_folder_hangs(host, monkeypatch):
    job = running(host, ENDLESS)
    monkeypatch.setattr(QueueFolder, "cancel_requests", lambda _: host.clock.sleep(DAY))
    host.run(20)
    host.cancel(job)
    host.run(1)
    assert host.record(job).state == "cancelled"


@pytest.mark.parametrize("seed", range(4))
def test_a_job_that_is_suspended_during_a_takeover_is_resumed_once(monkeypatch, seed):
    with closing(SimulatedHost(seed, cards=1, driver=DRIVER)) as host:
        monkeypatch.setattr(Disk, "read_output", lambda *_: host.clock.sleep(3))
        job = running(host, Program(200))
        host.kill(job)
        host.change("suspend", job)
        host.recover()
        host.run(20)
        host.steer("resume", job)
        host.run_to_the_end()
        assert (host.record(job).state, host.logs[job].messages.count("resumed")) == ("succeeded", 1)


def test_a_sweep_goes_on_when_its_first_run_is_suspended_while_it_loads(host):
    sweep = running(host, Program(1000, cores=1.0), runs=3, mib=5000)
    host.steer("suspend", f"{sweep}-1")
    host.run(60)
    assert start_order(host)[:2] == [f"{sweep}-1", f"{sweep}-2"]


def test_an_updated_job_outlasts_a_passing_fault_of_its_card(host, monkeypatch):
    running(host, Program(100))
    job, card = waiting(host, mib=20_000), Cards._card
    host.steer("update", job, gpus=Gpus(1, 10_000))
    with monkeypatch.context() as patch:
        patch.setattr(Cards, "_card", lambda *arguments: replace(card(*arguments), fault="cannot be read"))
        host.wake_all()
        host.run(30)
    host.run_to_the_end()
    assert host.record(job).state == "succeeded"


def test_a_resume_that_is_taken_back_while_the_engine_is_down_does_not_happen(host):
    job = running(host, Program(1000))
    host.steer("suspend", job)
    host.engine._down_until = host.clock.now + 20
    host.steer("resume", job)
    host.run(2)
    assert host.steer("suspend", job) is None
    host.run(60)
    assert (host.record(job).phase, host.executions(job)[0].suspensions) == (Phase.SUSPENDED, 1)
