import pytest

from launcher.engine.container import ending_of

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
    ending = ending_of(state, engine_was_away=True)
    assert (ending and (ending.code, ending.started_at)) == expected
