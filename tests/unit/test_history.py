import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from launcher.errors import LaunchError
from launcher.job import Job
from launcher.runs import outcome
from launcher.runs.log import Excerpt, LogReader, LogWriter, Stream
from launcher.runs.paths import host_state
from launcher.runs.record import Record
from launcher.runs.store import History

JOB = Job("/p/job.yaml", "train", "/p", "x")


@pytest.fixture
def history(tmp_path):
    return History(str(tmp_path))


def record(run_id, state="succeeded", at=0.0, **more):
    return Record(run_id, "train", JOB, at, state, **more)


def execute(tmp_path, *statement):
    with closing(sqlite3.connect(host_state(str(tmp_path)) / "history.sqlite")) as database, database:
        database.execute(*statement)


def test_jobs_are_found_by_id_prefix_and_name(history):
    history.save([record("ab12", at=1), record("ab34", at=2), replace(record("ff00"), name="50%'")])
    assert [history.find(text).id for text in ("ab12", "ab3", "train", "50%'")] == [
        "ab12",
        "ab34",
        "ab34",
        "ff00",
    ]
    history.save([record("cd56", "running")])
    assert history.find("train").id == "cd56"
    history.save([record("cd78", "queued")])
    for text, said in (("ab", "could be"), ("train", "could be"), ("%", "no job"), ("", "no job")):
        with pytest.raises(LaunchError, match=said):
            history.find(text)


def test_text_that_is_not_utf8_is_kept(history):
    odd = replace(record("a"), job=replace(JOB, args=("caf\udce9",)))
    history.save([odd])
    assert history.get("a") == odd


def test_a_record_of_format_1_opens(history, tmp_path):
    history.save([])
    stored = """{"id": "a", "name": "n", "submitted_at": 1, "of a later version": 1,
                 "job": {"file": "", "name": "n", "code": "", "command": ["x"]}}"""
    execute(tmp_path, "INSERT INTO runs VALUES ('a', NULL, 'n', 1, 1, '', NULL, ?)", [stored])
    assert history.get("a").job.command == ("x",)


def test_a_later_format_is_refused_untouched(history, tmp_path):
    history.save([])
    execute(tmp_path, "PRAGMA user_version = 2")
    with pytest.raises(LaunchError, match="format 2"):
        history.latest()


def test_only_recent_successes_of_the_same_job_teach(history):
    history.save([record("old", at=0, peak_gpu_memory_mib=9000)])
    history.save(record(f"r{n}", at=n, peak_gpu_memory_mib=1000 + n) for n in range(1, 11))
    history.save(
        [
            record("bad", "failed", at=20, peak_gpu_memory_mib=8000),
            record("none", at=21, peak_gpu_memory_mib=0),
        ]
    )
    assert history.peak_mib(JOB) == 1010
    assert history.peak_mib(replace(JOB, image="other")) is None


@pytest.mark.parametrize(
    ("text", "metrics"),
    [
        ('{"acc": 0.5, "t": {"loss": NaN}, "curve": [1]}', {"acc": 0.5, "t.loss": "nan"}),
        ("[1]", {}),
        ("{", {}),
    ],
)
def test_metrics(tmp_path, text, metrics):
    (tmp_path / "metrics.json").write_text(text)
    assert outcome.exited(record("a", output_dir=str(tmp_path), started_at=1), 0).metrics == metrics
    assert outcome.exited(record("resumed", at=2**40, output_dir=str(tmp_path), started_at=1), 1).metrics == {}


def test_a_log_goes_on_after_half_a_frame(tmp_path):
    file, reader = tmp_path / "log", LogReader(tmp_path / "log")
    LogWriter(file).write(Stream.STDOUT, b"\xff\0one")
    with file.open("ab") as torn:
        torn.write(b"\1\0\0\0\0\0\0\x09half")
    assert list(reader.frames()) == [(Stream.STDOUT, b"\xff\0one")]
    successor = LogWriter(file)
    successor.write(99, b"a stream of a later version")
    successor.write(Stream.STDERR, b"two")
    assert list(reader.frames()) == [(Stream.STDERR, b"two")]


def test_an_excerpt_keeps_both_ends_in_bounded_memory():
    excerpt = Excerpt()
    for chunk in (b"first", *[b"x" * 32_000] * 100, b"last"):
        excerpt.add(chunk)
    assert str(excerpt).startswith("first")
    assert str(excerpt).endswith("last")
    assert len(str(excerpt)) < 400_000
