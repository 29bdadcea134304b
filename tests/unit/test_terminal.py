"""What a job has shown on its terminal is logged as the job wrote it."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.supervisor.terminal import PlainLineEnds


@given(st.text("a\r\n"), st.integers(1, 5))
def test_the_terminals_carriage_returns_go_wherever_the_output_is_cut(written, size):
    shown, logged = written.replace("\n", "\r\n").encode(), []
    lines = PlainLineEnds(logged.append)
    for start in range(0, len(shown), size):
        lines.write(shown[start : start + size])
    lines.flush()
    assert b"".join(logged) == written.encode()
