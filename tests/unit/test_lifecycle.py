"""The transition function: a table of cases, and what holds for any series of events."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.diagnosis import Diagnosis
from launcher.errors import LaunchError
from launcher.job import Gpus, Job
from launcher.placement import Demand
from launcher.runs import events as ev
from launcher.runs.events import EndedBy
from launcher.runs.lifecycle import MAX_FALSE_STARTS, grace_for, step
from launcher.runs.record import ATTEMPT_PHASES, WAITING_PHASES, HoldReason, Phase, Record, StopReason, decode_record
from launcher.runs.submission import with_runs
from launcher.values import replace

JOB = Job("/p/job.yaml", "train", "/p", "x")
ERROR = LaunchError(69, "engine", "it broke", "mend it")
LARGER = Demand(("GPU-0",), 1, 2000)
QUEUED = [ev.Prepared()]
STARTING = [*QUEUED, ev.Allocated("c1")]
RUNNING = [*STARTING, ev.Started(10)]
HOLD = ev.Held(HoldReason.SECRETS_UNSET, "its secrets")
CANCEL = ev.StopRequested(StopReason.CANCELLED, at=15)
LIMIT = ev.StopRequested(StopReason.TIME_LIMIT, at=15)
OVER_SHARE = ev.StopRequested(StopReason.OVER_SHARE, at=15)


def exited(code=0, by=EndedBy.PROGRAM, cause=None, at=20, **more):
    return ev.Exited(code, 10, at, by, cause and Diagnosis(cause, "a hint"), **more)


def after(events, require_gpu=False, **keys):
    """The record after these events, and the messages of the last."""
    run, messages = Record("a", "train", replace(JOB, **keys), 0, require_gpu=require_gpu), []
    for event in events:
        run, messages = step(run, event, now=30)
    return run, messages


@pytest.mark.parametrize(
    ("events", "phase", "grace"),
    [
        ([], Phase.PREPARING, None),
        (QUEUED, Phase.QUEUED, None),
        (STARTING, Phase.STARTING, None),
        (RUNNING, Phase.RUNNING, None),
        ([*QUEUED, HOLD], Phase.HELD, None),
        ([*QUEUED, HOLD, ev.Released()], Phase.QUEUED, None),
        ([HOLD, ev.Released()], Phase.PREPARING, None),
        ([*QUEUED, HOLD, ev.Allocated("c1")], Phase.HELD, None),
        ([*QUEUED, CANCEL, ev.Allocated("c1")], Phase.FINISHED, None),
        ([*STARTING, CANCEL], Phase.STOPPING, 5),
        ([*STARTING, CANCEL, ev.Started(10)], Phase.STOPPING, 5),
        ([*RUNNING, CANCEL, CANCEL], Phase.STOPPING, 5),
        ([*RUNNING, ev.StopRequested(StopReason.CANCELLED, 16, force=True), CANCEL], Phase.STOPPING, 0),
        ([*RUNNING, exited()], Phase.FINISHED, None),
        ([*RUNNING, ev.Adopted("c1", 1, 9)], Phase.RUNNING, None),
        ([*QUEUED, ev.Adopted("c1", 1, 9)], Phase.STARTING, None),
        ([*RUNNING, LIMIT, ev.Adopted("c1", 1, 9)], Phase.STOPPING, 5),
        ([*RUNNING, OVER_SHARE, ev.Adopted("c2", 2, 25)], Phase.STARTING, None),
    ],
)
def test_phases_and_the_time_to_stop(events, phase, grace):
    run, _ = after(events)
    assert (run.phase, grace_for(run) if run.phase is Phase.STOPPING else None) == (phase, grace)


@pytest.mark.parametrize(
    ("events", "keys", "expected"),
    [
        ([exited(0)], {}, ("succeeded", 0, "job", None)),
        ([exited(3)], {}, ("failed", 3, "job", None)),
        ([exited(0, EndedBy.SIGNAL)], {"retries": 1}, ("failed", 143, "launcher", "stopped_outside")),
        ([exited(137, EndedBy.SIGNAL)], {}, ("failed", 137, "job", "stopped_outside")),
        ([exited(0, EndedBy.ENGINE)], {}, ("failed", 143, "launcher", "engine_restart")),
        ([exited(255, EndedBy.ENGINE, "host_oom")], {"timeout": 5}, ("failed", 255, "job", "engine_restart")),
        ([exited(0, why_no_gpu="torch finds no CUDA device")], {}, ("failed", 78, "launcher", "driver")),
        ([exited(137, EndedBy.SIGNAL)], {"timeout": 5}, ("timed_out", 124, "launcher", None)),
        ([exited(0)], {"timeout": 5}, ("succeeded", 0, "job", None)),
        ([CANCEL, exited(0, EndedBy.SIGNAL)], {}, ("cancelled", 143, "launcher", None)),
        ([CANCEL, exited(0, at=12)], {}, ("succeeded", 0, "job", None)),
        ([CANCEL, exited(1, cause="port_in_use", at=12)], {"retries": 1}, ("failed", 1, "job", "port_in_use")),
        ([LIMIT, CANCEL, exited(137)], {}, ("timed_out", 124, "launcher", None)),
        ([OVER_SHARE, exited(0)], {}, ("failed", 1, "job", "over_share")),
        ([OVER_SHARE, CANCEL, exited(0, larger_demand=LARGER)], {"retries": 1}, ("cancelled", 143, "launcher", None)),
        ([exited(0, cause="driver")], {}, ("succeeded", 0, "job", "driver")),
        ([exited(0, cause="driver")], {"require_gpu": True}, ("failed", 78, "launcher", "driver")),
        ([ev.Lost("gone")], {}, ("lost", 125, "launcher", None)),
        ([CANCEL, ev.Lost("gone")], {}, ("cancelled", 143, "launcher", None)),
        ([ev.NotStarted(ERROR, is_final=True)], {}, ("failed", 69, "launcher", "engine")),
        ([CANCEL, ev.NotStarted(ERROR)], {}, ("cancelled", 143, "launcher", None)),
    ],
)
def test_how_a_running_job_ends(events, keys, expected):
    run, _ = after([*RUNNING, *events], **keys)
    assert (run.state, run.exit_code, run.exit_source, run.diagnosis and run.diagnosis.cause) == expected


@pytest.mark.parametrize(
    ("event", "keys", "is_retried"),
    [
        (exited(1, cause="port_in_use"), {"retries": 1}, True),
        (exited(1, cause="port_in_use"), {}, False),
        (exited(1, cause="port_in_use", can_retry=False), {"retries": 1}, False),
        (exited(1, cause="device_assert"), {"retries": 1}, False),
        (exited(1), {"retries": 1}, False),
        (exited(0, EndedBy.ENGINE), {"retries": 1}, True),
        (exited(1, cause="cuda_oom"), {"retries": 1}, False),
        (exited(1, cause="cuda_oom", larger_demand=LARGER), {"retries": 1}, True),
        (exited(1, cause="cuda_oom", larger_demand=LARGER), {}, False),
        (exited(1, cause="cuda_oom", larger_demand=LARGER), {"gpus": Gpus(memory_mib="auto")}, True),
    ],
)
def test_what_is_tried_again(event, keys, is_retried):
    run, _ = after([*RUNNING, event], **keys)
    assert (run.phase is Phase.QUEUED) == is_retried
    assert run.retry_demand == (event.larger_demand if is_retried else None)


def test_a_cancel_while_a_retry_waits_keeps_the_first_attempt():
    run, _ = after([*RUNNING, exited(1, cause="port_in_use"), CANCEL], retries=1)
    (first,) = run.attempt_results
    assert (run.state, first.number, first.exit_code, first.diagnosis.cause) == ("cancelled", 1, 1, "port_in_use")


def test_false_starts_use_up_no_attempt_but_are_bounded():
    false_starts = [ev.Allocated("c1"), ev.NotStarted(ERROR)] * MAX_FALSE_STARTS
    run, _ = after([*QUEUED, *false_starts[:-2]])
    assert (run.phase, run.attempts, run.attempt_results) == (Phase.QUEUED, 0, ())
    run, _ = after([*QUEUED, *false_starts])
    assert (run.state, run.error.message) == ("failed", "it broke")


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([[], []], (Phase.PREPARING, "queued", None)),
        ([QUEUED, QUEUED], (Phase.QUEUED, "queued", None)),
        ([RUNNING, QUEUED], (Phase.RUNNING, "running", None)),
        ([[*RUNNING, exited()], QUEUED], (Phase.RUNNING, "running", None)),
        ([[*RUNNING, exited()], [HOLD]], (Phase.HELD, "queued", None)),
        ([[*RUNNING, exited()]] * 2, (Phase.FINISHED, "succeeded", 0)),
        ([[*RUNNING, exited()], [CANCEL]], (Phase.FINISHED, "failed", 1)),
        ([[ev.Failed(ERROR)]] * 2, (Phase.FINISHED, "failed", 69)),
    ],
)
def test_a_sweep_follows_its_runs(runs, expected):
    sweep = with_runs(after([], sweep={"n": ("1", "2")})[0], [1, 2])
    sweep, _ = step(sweep, ev.RunsChanged([after(events)[0] for events in runs]), 30)
    assert (sweep.phase, sweep.state, sweep.exit_code) == expected


containers = st.sampled_from(["c1", "c2", "c3"])
times = st.integers(10, 40)
any_event = st.one_of(
    st.sampled_from([ev.Prepared(), HOLD, ev.Released(), ev.Started(10), ev.Lost("gone"), ev.Failed(ERROR)]),
    st.builds(ev.Allocated, containers),
    st.builds(ev.Adopted, containers, st.integers(1, 3), times),
    st.builds(ev.NotStarted, st.just(ERROR), st.booleans()),
    st.builds(ev.StopRequested, st.sampled_from(StopReason), times, st.booleans()),
    st.builds(
        exited,
        st.sampled_from([0, 0, 1, 137]),
        st.sampled_from(EndedBy),
        st.sampled_from([None, "port_in_use", "cuda_oom", "driver"]),
        times,
        larger_demand=st.sampled_from([None, LARGER]),
    ),
)
# Most series of single events finish a run at once, so they are mixed with the steps that lead up to an exit.
any_series = st.lists(st.just(RUNNING) | st.just(STARTING) | st.lists(any_event, min_size=1, max_size=2), max_size=8)
any_job = st.fixed_dictionaries({"retries": st.integers(0, 2), "timeout": st.sampled_from([None, 15])})


def steps_of(series, keys):
    run, _ = after([], **keys)
    for event in (event for events in series for event in events):
        before, (run, messages) = run, step(run, event, now=50)
        yield before, event, run, messages


def documented_transitions():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    return set(re.findall(r"(?m)^ +(\w+) --> (\w+)", page))


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(any_series, any_job)
def test_what_holds_for_any_series_of_events(series, keys):
    in_the_diagram = documented_transitions()
    for before, event, run, _ in steps_of(series, keys):
        if before.phase is Phase.FINISHED:
            assert run == before
        if run.phase is not before.phase and not isinstance(event, ev.Adopted):
            assert (before.phase, run.phase) in in_the_diagram
        assert (run.state == "queued") == (run.phase in WAITING_PHASES)
        assert (run.state == "running") == (run.phase in ATTEMPT_PHASES)
        assert (run.exit_code is None) == (run.finished_at is None) == run.active
        assert (run.exit_code == 0) == (run.state == "succeeded")
        assert (run.hold_reason is not None) == (run.phase is Phase.HELD)
        assert (run.phase is Phase.STOPPING) == bool(run.active and run.stop_reason)
        assert run.attempt_results[: len(before.attempt_results)] == before.attempt_results
        if run.state == "succeeded" and before.active:
            assert (event.code, event.ended_by) == (0, EndedBy.PROGRAM)
        if before.stopping:
            assert run.phase in (Phase.STOPPING, Phase.FINISHED)
        if before.phase is Phase.RUNNING and run.phase is Phase.QUEUED and isinstance(event, ev.Exited):
            assert run.attempts <= keys["retries"]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(any_series, any_job)
def test_a_record_is_stored_whole_in_every_phase(series, keys):
    for _, _, run, _ in steps_of(series, keys):
        assert decode_record(json.loads(json.dumps(msgspec.to_builtins(run)))) == run
