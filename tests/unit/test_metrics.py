"""Metrics from files and from patterns, and the last lines of a log."""

import itertools
import json
import os
import re
import time
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import LaunchError, load
from launcher.job import Job
from launcher.results import printed as output
from launcher.results.printed import OutputMatcher
from launcher.results.reader import MetricsReader
from launcher.runs.log import LogReader, LogWriter, Stream
from launcher.runs.record import AttemptResult, Record

PATTERNS = {"val": r"Val: ([\d.]+)", "test": r"^Test: (\S+)$"}


def reader(metrics, folder="/none", **fields):
    job = Job("", "", "", "", metrics=metrics)
    fields |= {"output_dir": str(folder), "parameters": {"seed": "7"}}
    return MetricsReader(Record("id", "", job, time.time() - 5, **fields))


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("agg/val/best.json", '{"epoch": 3, "accuracy": 0.8}\n', {"epoch": 3, "accuracy": 0.8}),
        ("m.json", '\ufeff{\r\n "a": {"b": NaN},\r\n "c": [1]\r\n}', {"a.b": "nan"}),
        ("stats.json", '{"a": 1, "b": 1}\n{"a": 2}\n{"a": 3, "b', {"a": 2, "b": 1}),
        ("torn.json", '{"a": 1, "b": 1}\n{"a": 2, "b\n\0\0\n{"a": 3}\n', {"a": 3, "b": 1}),
        ("short.csv", 'a,b,note\n1,0.5,"x\ny"\n2,0.9\n', {"a": 2, "b": 0.9, "note": "x\ny"}),
        ("rows.json", '[{"a": 1, "b": 1},\n {"a": 2}]', {"a": 2, "b": 1}),
        ("bar.csv", "a,b\n1,2\r3,4\n", {"a": 3, "b": 4}),
        ("wide.csv", "a,b\n1,2,\n3,4,5\n", {"a": 1, "b": 2}),
        ("long.jsonl", "".join(json.dumps({"epoch": n}) + "\n" for n in range(20_000)), {"epoch": 19_999}),
        ("m.csv", "\ufeffstep,val,note\r\n1,0.5,x\r\n2,,\r\n3", {"step": 2, "val": 0.5, "note": "x"}),
        ("long.csv", "a,b\n" + "".join(f"{n},1e-3\n" for n in range(20_000)), {"a": 19_999, "b": 0.001}),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_gives_its_last_values(tmp_path, name, text, values):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text, newline="")
    assert reader(name, tmp_path).read(is_final=True) == values


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_document_that_is_too_large_is_named_so(tmp_path, indent):
    (tmp_path / "m.json").write_text(json.dumps({str(n): n for n in range(20_000)}, indent=indent))
    metrics = reader("m.json", tmp_path)
    assert metrics.read(is_final=True) == {}
    assert "it is over 64 KiB" in metrics.warnings(True)[0]


def test_a_name_takes_parameters_and_a_star(tmp_path):
    for version in (0, 1):
        (file := tmp_path / f"[7]/version_{version}/m.json").parent.mkdir(parents=True)
        file.write_text(json.dumps({"version": version}))
        os.utime(file, (time.time() + version,) * 2)
    assert reader("[${{ seed }}]/version_*/m.json", tmp_path).read() == {"version": 1}


def test_half_a_file_keeps_the_values_until_the_end_and_then_warns(tmp_path):
    metrics = reader("m.json", tmp_path)
    assert (metrics.read(), "has not written m.json" in metrics.warnings(True)[0]) == ({}, True)
    (tmp_path / "m.json").write_text('{"a": 1}')
    assert metrics.read() == {"a": 1}
    (tmp_path / "m.json").write_text('{"a"')
    assert (metrics.read(), metrics.read(is_final=True)) == ({"a": 1}, {})
    assert ("it is not JSON" in metrics.warnings(True)[0], metrics.warnings(False)) == (True, [])


@pytest.mark.parametrize(
    ("age", "values", "warnings"),
    [(0, {"a": 1}, []), (3, {"a": 1}, ["metrics: metrics.json is as an earlier attempt left it"]), (60, {}, [])],
)
def test_a_file_counts_from_the_submission_on(tmp_path, age, values, warnings):
    now = time.time()
    metrics = reader(None, tmp_path, attempt_results=(AttemptResult(1, now - 4, now - 2, 1, (), None),))
    (file := tmp_path / "metrics.json").write_text('{"a": 1}')
    os.utime(file, (now - age,) * 2)
    assert (metrics.read(is_final=True), metrics.warnings(True)) == (values, warnings)


def test_a_fifo_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "metrics.json")
    assert reader(None, tmp_path).read() == {}


@pytest.mark.parametrize(
    ("printed", "values"),
    [
        (b"Val: 0.1 Val: 0.25.\nTest: 7\nTest: 8 and more\n", {"val": 0.25, "test": 7}),
        (b"\rVal: \x1b[1m0.1\x1b[0m\rVal: \x1b[32m.5\x1b[0m", {"val": 0.5}),
        (b"\xff\nTest: nan\r\nVal: \n1", {"test": "nan"}),
        (b"Test: 1e999\n", {"test": "inf"}),
        (b"Val: 1\n" + b"noise\n" * 100_000, {"val": 1}),
        (b"." * 131_068 + b"Val: 12345" + b"." * 0 + b" " * 200_000, {"val": 12345}),
    ],
    ids=range(6),
)
def test_the_last_match_counts(printed, values):
    metrics = reader(PATTERNS)
    metrics.add_output(1, printed)
    assert metrics.read(is_final=True) == values


def test_half_a_line_does_not_count_yet_and_streams_do_not_mix():
    metrics = reader(PATTERNS)
    for stream, data in ((1, b"Val: 1\nVal: 0."), (2, b"9\n")):
        metrics.add_output(stream, data)
    assert metrics.read() == {"val": 1}
    metrics.add_output(1, b"75\n")
    assert (metrics.read(is_final=True), metrics.warnings(True)) == (
        {"val": 0.75},
        ["metrics: no line of the output matches the pattern of test"],
    )


@pytest.mark.parametrize("is_read_meanwhile", [False, True])
@pytest.mark.parametrize(
    "writes",
    [
        [(2, b"\rVal: 1"), (1, b"Val: 2\n")],
        [(1, b"Val: 1\n"), (2, b"Val: 2"), (1, b"noise\n")],
        [(1, b"x"), (2, b"Val: 1"), (1, b" Val: 2")],
    ],
)
def test_a_line_without_an_end_counts_as_of_when_it_was_written(writes, is_read_meanwhile):
    metrics = reader(PATTERNS)
    for stream, data in writes:
        metrics.add_output(stream, data)
        if is_read_meanwhile:
            metrics.read()
    assert metrics.read(is_final=True) == {"val": 2}


def test_a_pattern_over_two_lines_is_refused():
    with pytest.raises(LaunchError, match="can never match"):
        load({"command": "t", "metrics": {"a": r"(a)\n(b)"}})


def test_a_burst_takes_no_more_time_than_is_saved_up(monkeypatch):
    ticks = itertools.count()  # Each look at the clock costs 0.1 s, so the first block takes most of the time.
    monkeypatch.setattr(output, "time", SimpleNamespace(monotonic=lambda: 0, thread_time=lambda: next(ticks) / 10))
    reader({f"p{n}": "(a)" for n in range(8)}).add_output(1, b"noise\n" * 100_000)
    assert 4 < next(ticks) / 10 < 5.5


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([b"Val: ", b"1", b"23", b"\n", b"x" * 300, b"x\n" * 3000]), max_size=30),
    st.integers(1, 5000),
)
def test_it_finds_what_a_search_of_the_whole_output_would(pieces, size):
    printed, metrics = b"".join(pieces), reader(PATTERNS)
    for start in range(0, len(printed), size):
        metrics.add_output(1, printed[start : start + size])
    assert list(metrics.read(is_final=True).values()) == [
        int(n) for n in re.findall(rb"Val: (\d+)", printed)[-1:] if len(n) <= 30
    ]


def test_a_pattern_that_would_backtrack_for_ever_ends():
    metrics = reader({"a": r"^((?:a+)+)$"})
    metrics.add_output(1, b"aa\n" + b"a" * 60_000 + b"!\n")
    assert metrics.read(is_final=True) == {"a": "aa"}


def test_without_time_it_keeps_the_end_in_bounded_memory_and_says_so(monkeypatch):
    metrics, noise = reader(PATTERNS), b"noise\n" * 10_000
    with monkeypatch.context() as patch:
        patch.setattr(output, "_SPARE_CPU_S", 0)
        tracemalloc.start()
        for data in (*[noise] * 500, *[b"." * 60_000] * 500, b"\nVal: 2\n"):
            metrics.add_output(1, data)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (metrics.read(is_final=True), peak < 2**21) == ({"val": 2}, True)
    assert "too slow" in metrics.warnings(False)[0]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(frames=st.lists(st.text("a\n", max_size=5), max_size=6), count=st.integers(0, 5))
def test_tail_gives_the_last_lines(tmp_path_factory, frames, count):
    writer = LogWriter(file := tmp_path_factory.mktemp("log") / "log")
    for frame in frames:
        writer.write(Stream.STDOUT, frame.encode())
        writer.say("not a line of the job's")
    writer.close()
    shown = b"".join(data for stream, data in LogReader(file).tail(count) if stream is Stream.STDOUT)
    assert shown.decode() == "".join("".join(frames).splitlines(keepends=True)[-count:] if count else [])


@pytest.mark.parametrize("frame_bytes", [1, 7, 2**20])
@pytest.mark.parametrize(
    ("update", "end", "shown"),
    [
        ("\r{}%", "\ndone\n", "3000%\ndone\n"),
        ("\r{}%", "\r\ndone\r\n", "3000%\r\ndone\r\n"),
        ("\r{}%", "", "start\n3000%"),
        ("{}%\r", "", "start\n3000%\r"),
    ],
)
def test_tail_gives_a_progress_bars_last_state(tmp_path, frame_bytes, update, end, shown):
    printed = ("start\n" + "".join(map(update.format, range(1, 3001))) + end).encode()
    writer = LogWriter(tmp_path / "log")
    for at in range(0, len(printed), frame_bytes):
        writer.write(Stream.STDERR, printed[at : at + frame_bytes])
    writer.close()
    assert b"".join(data for _, data in LogReader(tmp_path / "log").tail(2)).decode() == shown


@pytest.mark.parametrize(
    ("pattern", "output", "value"),
    [
        (r"Loss: ([\d.]+)", "Loss: 3.2e-05", 3.2e-05),
        (r"Loss: ([\d.]+)", "Loss: 0.5\nLoss: nan", "nan"),
        (r"Loss: (\d+\.\d+)", "Loss: 0.5\nLoss: -inf", "-inf"),
        (r"Loss: ([0-9.]+)", "Loss: 0.5\nLoss: info", 0.5),
        (r"R2: (?P<value>[\d.]+)", "R2: -0.25.", -0.25),
        (r"R2\D+([\d.]+)", "R2 = -1.5", -1.5),
        (r"Loss.*([\d.]+)", "Loss is 3.2e-05", 3.2e-05),
        (r"fold-(\d+)", "fold-3", 3),
        (r"(\d+)/50", "Epoch 7/50", 7),
        (r"id (\d{2})", "id 1234", 12),
        (r"(Val|Hits@(\d+)): {number}", "Hits@20: 0.7", 0.7),
        ("Val: {number}%", "Val: 71.5%", 71.5),
        (r"Val: (\S+)", "Val: 71.5%", 71.5),
    ],
)
def test_a_group_that_asks_for_a_number_gets_all_of_it(pattern, output, value):
    matcher = OutputMatcher({"x": pattern})
    matcher.add(1, output.encode())
    assert matcher.values(is_final=True) == {"x": value}
