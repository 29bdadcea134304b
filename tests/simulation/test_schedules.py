"""Random jobs under random faults. A seed fixes all of a schedule, so a failure can be run again alone."""

import logging
import os
from collections import Counter
from contextlib import closing
from itertools import pairwise

import pytest

from launcher.errors import logger
from launcher.job import Gpus
from launcher.runs.lifecycle import MAX_FALSE_STARTS
from launcher.runs.record import Phase
from tests.simulation.engine import CARD_MIB, Program
from tests.simulation.host import SimulatedHost

SCHEDULES = int(os.environ.get("SCHEDULES", 2000))
BATCHES = 4
PORT_IN_USE = "OSError: [Errno 98] Address already in use"


class Bugs(logging.Handler):
    """Collects the exceptions that the supervisor has outlived without expecting them."""

    def __init__(self):
        super().__init__()
        self.found = []

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], InjectedError):
            self.found.append(self.format(record))


class InjectedError(Exception):
    pass


@pytest.fixture
def bugs(monkeypatch):
    handler = Bugs()
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "propagate", False)
    return handler.found


def submit_one(host):
    chance = host.chance
    outcomes = [(0, ""), (0, ""), (0, ""), (3, ""), (1, PORT_IN_USE)]
    programs = [
        Program(chance.uniform(0, 1.5), *chance.choice(outcomes), code_on_sigterm=chance.choice([0, 0, 143, None]))
        for _ in range(2)
    ]
    mib = chance.choice([None, 15_000, 25_000])
    host.submit(
        *programs,
        runs=chance.choice([0, 0, 0, 2, 3]),
        mib=mib,
        count=1 if mib else chance.choice([1, 2]),
        retries=chance.choice([0, 0, 1]),
        timeout=chance.choice([None, None, None, 0.7]),
        stop_grace=0.3,
        tied=chance.random() < 0.1,
        preemptible=chance.random() < 0.25,
        after=[chance.choice(host.jobs()).id] if host.saved and chance.random() < 0.2 else [],
    )


def disturb(host):
    chance, engine, now = host.chance, host.engine, host.clock.now
    seconds = chance.choice([0.3, 0.3, 2, 2, 2, 35])
    accidents = [
        *[lambda: host.kill(chance.choice(host.jobs()).id)] * 4,
        *[host.recover] * 3,
        lambda: host.cancel(chance.choice(list(host.saved)), force=chance.random() < 0.3),
        lambda: host.reboot(power_cut=chance.random() < 0.5),
        lambda: engine.restart(min(seconds, 8)),
        lambda: engine.freeze(seconds),
        lambda: [engine.send_stop(each, 0.2) for each in engine.running()[:1]],
        lambda: engine.start_errors.append("ttrpc: closed"),
        lambda: engine.follow_errors.append(InjectedError()),
        lambda: setattr(host.cards, "hung_until", now + seconds),
        lambda: setattr(host, "disk_full_until", now + seconds),
        *[lambda: host.change(chance.choice(["hold", "release"]), chance.choice(list(host.saved)))] * 2,
        lambda: host.change("update", chance.choice(list(host.saved)), priority=5, gpus=Gpus(1, 20_000)),
        *[lambda: host.change("suspend", chance.choice(list(host.saved)))] * 3,
        *[lambda: host.change("resume", chance.choice(list(host.saved)))] * 2,
        lambda: engine.checkpoint_answers.append("broken the driver failed"),
    ]
    chance.choice(accidents)()


def play(host):
    host.engine.fault_rate = host.chance.choice([0, 0, 0.03])
    submit_one(host)
    for _ in range(host.chance.randint(2, 8)):
        host.run(host.chance.expovariate(3))
        (submit_one if len(host.saved) < 5 and host.chance.random() < 0.3 else disturb)(host)
    host.engine.fault_rate = 0
    for _ in range(200):
        host.recover()
        for run in host.saved.values():
            if run.active and run.suspension and not run.suspension.resumes:
                host.change("resume", run.id)
            elif run.active and run.is_held_by_user:
                host.change("release", run.id)
        host.run(2)
        if not any(job.supervisor_pid for job in host.jobs()):
            return


def check_host(host):
    assert [job.id for job in host.jobs() if job.active or job.supervisor_pid] == [], "it has hung"
    files = [*host.tickets, *host.activities, *host.suspended, *host.deadlines]
    assert [*host.engine.by_id, *files] == [], "something has leaked"
    assert host.engine.most_promised_mib <= CARD_MIB, "a card was overbooked"


def check_run(host, job, run):
    executions = host.executions(run.id)
    asked_to_cancel = any(each.stop and each.run_id in (job.id, run.id) for each in host.requests.values())
    assert run.phase is Phase.FINISHED
    if not (run.job.preemptible and host.disk_full_until > 0):  # A full disk can lose the count of preemptions.
        assert len(executions) <= run.job.retries + run.preemptions + 1, "it ran too often"
    assert run.job.preemptible or not run.preemptions
    assert all(a.finished_at <= b.started_at for a, b in pairwise(executions)), "it ran twice at once"
    if executions:
        assert all(host.saved[other].state == "succeeded" for other in job.after), "it ran after a failure"
    if run.state == "succeeded":
        assert (executions[-1].ended_by, executions[-1].code) == ("program", 0), "a false success"
        named = tuple(gpu.uuid for gpu in run.gpus)
        assert named == executions[-1].reservation.placement.gpus or (host.cards.hung_until > 0 and not named)
    elif run.state == "lost":
        raise AssertionError("it was lost, although its container was never removed")
    elif run.state == "cancelled":
        assert asked_to_cancel or job.id in host.tied, "nobody had cancelled it"
    elif run.state == "skipped":
        assert any(host.saved[other].state != "succeeded" for other in job.after)
    elif run.state == "timed_out":
        assert run.job.timeout, "it had no time limit"
    elif run.error:
        assert sum(each.run_id == run.id for each in host.engine.executions) >= MAX_FALSE_STARTS, run.error
    elif run.diagnosis and run.diagnosis.cause in ("checkpoint_failed", "preempted"):
        assert executions[-1].ended_by != "program"
    else:
        assert run.exit_code == (executions[-1].code or 143), "its exit code is not its container's"
    by_container = {each.reservation.container: each for each in executions}
    for result in run.attempt_results:
        assert result.exit_code is None or result.exit_code == by_container[result.container].code


def run_schedule(seed):
    """Plays and checks one schedule, and returns the states of its runs."""
    with closing(SimulatedHost(seed, driver="580.178.04" if seed % 3 else "535.129.03")) as host:
        play(host)
        check_host(host)
        for job in host.jobs():
            for run in job.runs or [job]:
                check_run(host, job, run)
            assert job.state != "succeeded" or all(run.state == "succeeded" for run in job.runs or ())
        return [run.state for job in host.jobs() for run in job.runs or [job]]


@pytest.mark.parametrize("batch", range(BATCHES))
def test_no_schedule_overbooks_leaks_hangs_or_lies(batch, bugs):
    states = Counter()
    for seed in range(batch, SCHEDULES, BATCHES):
        try:
            states.update(run_schedule(seed))
            assert bugs == []
        except Exception as error:
            raise AssertionError(f"in run_schedule({seed})") from error
    if SCHEDULES >= 2000:  # Fewer may miss the rare endings.
        assert set(states) == {"succeeded", "failed", "cancelled", "timed_out", "skipped"}


def test_a_seed_fixes_a_schedule(bugs):
    assert [run_schedule(seed) for seed in range(20)] == [run_schedule(seed) for seed in range(20)]
