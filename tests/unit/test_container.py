"""What the Docker runtime makes of the engine's words."""

from types import SimpleNamespace

import pytest

from launcher.guard.folder import parse_ending
from launcher.runs.events import EndedBy
from launcher.runtime.docker.client import ApiError
from launcher.runtime.docker.container import Container, exit_of
from launcher.runtime.errors import ContainerGoneError
from launcher.runtime.interface import ContainerExit
from launcher.supervisor.judging import what_ended

NEVER, EARLY, LATE = "0001-01-01T00:00:00Z", "1970-01-01T00:00:01.5Z", "1970-01-01T00:00:09.000000001Z"


@pytest.mark.parametrize(
    ("status", "code", "started", "finished", "expected"),
    [
        ("exited", 3, EARLY, LATE, (3, 1.5)),
        ("created", 0, NEVER, NEVER, (0, None)),
        ("exited", 0, NEVER, NEVER, (0, None)),
        ("exited", 0, NEVER, LATE, (0, None)),
        ("exited", 255, EARLY, NEVER, (255, 1.5)),
        ("exited", 0, EARLY, NEVER, None),
    ],
)
def test_only_a_container_that_ran_and_ended_has_a_result(status, code, started, finished, expected):
    state = {"Status": status, "ExitCode": code, "StartedAt": started, "FinishedAt": finished, "OOMKilled": False}
    ended = exit_of(state)
    assert (ended and (ended.code, ended.started_at)) == expected


def test_a_container_that_the_engine_calls_running_after_its_exit_is_not_followed_for_ever():
    """Docker 20.10 stays in this state once it has seen the exit before the end of the start."""

    def refuse(method, path):
        raise ApiError("no such process")

    state = {"Status": "running", "Running": True, "ExitCode": 0, "StartedAt": LATE, "FinishedAt": EARLY}
    engine = SimpleNamespace(inspect=lambda _: {"State": state}, call=refuse)
    with pytest.raises(ContainerGoneError, match="how the container ended"):
        Container(engine, "c", 0, False, print).follow(print)


@pytest.mark.parametrize(
    ("code", "recorded", "circumstances", "expected"),
    [
        (0, "0 \n", {}, EndedBy.PROGRAM),
        (255, "0 \n", {"engine_restarted": True}, EndedBy.PROGRAM),
        (137, "137 \n", {}, EndedBy.PROGRAM),
        (143, "0 stopped\n", {}, EndedBy.SIGNAL),
        (143, "0 stopped\n", {"engine_restarted": True}, EndedBy.ENGINE),
        (137, "", {}, EndedBy.SIGNAL),
        (137, "", {"oom_killed": True}, EndedBy.PROGRAM),
        (255, "", {"engine_restarted": True}, EndedBy.ENGINE),
        (143, "0 ", {}, EndedBy.SIGNAL),
        (0, "", {}, EndedBy.PROGRAM),
    ],
)
def test_what_ended_a_container(code, recorded, circumstances, expected):
    assert what_ended(ContainerExit(code, 1, 1000, **circumstances), parse_ending(recorded, 1000)) is expected
