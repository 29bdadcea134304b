import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from launcher.errors import LaunchError
from launcher.job import Job
from launcher.placement.estimates import Observation
from launcher.results.reader import with_metrics
from launcher.runs.log import Excerpt, LogReader, LogWriter, Stream
from launcher.runs.paths import host_state
from launcher.runs.record import Phase, Record, StopReason
from launcher.runs.store import History
from launcher.values import replace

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
    history.save([record("a")])
    execute(tmp_path, "PRAGMA user_version = 2")
    before = history.file.read_bytes()
    for use in (
        lambda: list(history.newest_first()),
        history.check,
        lambda: history.save([record("b")]),
        lambda: history.forget("a"),
    ):
        with pytest.raises(LaunchError, match="format 2"):
            use()
    assert history.file.read_bytes() == before


def insert(tmp_path, run_id, **fields):
    job = {"file": "", "name": "n", "code": "", "command": "x"}
    stored = json.dumps({"id": run_id, "name": "n", "submitted_at": 1, "job": job} | fields)
    execute(tmp_path, "INSERT INTO runs VALUES (?, NULL, 'n', 1, 1, '', NULL, ?)", [run_id, stored])


@pytest.mark.parametrize(
    ("fields", "phase", "stop_reason"),
    [
        ({"state": "queued"}, Phase.QUEUED, None),
        ({"state": "running"}, Phase.RUNNING, None),
        ({"state": "running", "stopping": 124}, Phase.STOPPING, StopReason.TIME_LIMIT),
        ({"state": "failed"}, Phase.FINISHED, None),
        ({"state": "running", "phase": "of a later version"}, Phase.RUNNING, None),
    ],
)
def test_a_missing_or_unknown_phase_follows_from_the_state(history, tmp_path, fields, phase, stop_reason):
    history.save([])
    insert(tmp_path, "a", **fields)
    assert (history.get("a").phase, history.get("a").stop_reason) == (phase, stop_reason)


def test_an_old_record_has_every_field_in_its_json(history, tmp_path):
    history.save([])
    insert(tmp_path, "a")
    old, new = history.get("a").to_json(), record("b").to_json()
    assert (old.keys(), old["job"].keys()) == (new.keys(), new["job"].keys())


@pytest.mark.parametrize("fields", [{"state": "paused"}, {"backend": "k8s"}, {"phase": []}, {"job": 1}, {"runs": [1]}])
def test_a_record_that_cannot_be_read_hides_no_other(history, tmp_path, fields):
    history.save([record("good", "queued")])
    insert(tmp_path, "odd", **fields)
    assert [each.id for each in (*history.newest_first(), *history.unfinished())] == ["good"] * 2
    with pytest.raises(LaunchError, match="the record of odd cannot be read"):
        history.find("odd")


def test_a_damaged_history_is_named_as_such_and_kept(history):
    history.save([record("a")])
    history.file.write_bytes(damaged := b"rubbish" * 1000)
    for use in (lambda: list(history.newest_first()), history.check, lambda: history.save([record("b")])):
        with pytest.raises(LaunchError) as raised:
            use()
        assert "damaged" in raised.value.hint
    assert history.file.read_bytes() == damaged


def test_a_record_in_the_jobs_folder_goes_before_the_history_until_it_is_imported(history, tmp_path):
    history.save([record("a", "running")])
    (tmp_path / "runs/a").mkdir(parents=True)
    history.save_unsaved(record("a", "failed"), LaunchError(69, "history", "it is read-only"))
    assert [each.state for each in (history.get("a"), history.find("train"), *history.newest_first())] == ["failed"] * 3
    assert "it is read-only" in history.unsaved_warning("a")
    history.import_unsaved("a")
    assert (history.get("a").state, list((tmp_path / "runs/a").iterdir())) == ("failed", [])


def test_only_recent_successes_of_the_same_job_teach(history):
    history.save([record("old", at=0, peak_gpu_memory_mib=9000)])
    history.save(record(f"r{n}", at=n, peak_gpu_memory_mib=1000 + n) for n in range(1, 11))
    history.save(
        [
            record("bad", "failed", at=20, peak_gpu_memory_mib=8000),
            record("none", at=21, peak_gpu_memory_mib=0),
        ]
    )
    assert [each.memory_mib for each in history.observations(JOB)] == list(range(1010, 1000, -1))
    assert history.observations(replace(JOB, image="other")) == []


def test_a_sweep_teaches_through_its_runs_and_the_tensors_count_only_with_the_guard(history):
    figures = {"peak_gpu_memory_mib": 8000, "needed_gpu_memory_mib": 3000, "gpu_busy_percent": 90}
    history.save([record("s", runs=(), **figures), record("s-1", sweep="s", parameters={"lr": "1"}, **figures)])
    assert history.observations(JOB) == [Observation({"lr": "1"}, 3000, 90)]
    assert history.observations(replace(JOB, guard=False)) == [Observation({"lr": "1"}, 8000, 90)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"name": "b"}, True), ({}, False), ({"name": "b", "image": "b"}, False), ({"name": "b", "file": "/job"}, False)],
)
def test_runs_of_the_same_file_under_another_name(history, changes, expected):
    history.save([record("a", peak_gpu_memory_mib=1000)])
    assert history.has_run_under_other_name(replace(JOB, **changes)) == expected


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
    assert with_metrics(record("a", output_dir=str(tmp_path), started_at=1)).metrics == metrics
    assert with_metrics(record("resumed", at=2**40, output_dir=str(tmp_path), started_at=1)).metrics == {}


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


def output_of(reader):
    return b"".join(data if stream is Stream.STDOUT else b"<gap>" for stream, data in reader.frames())


def test_a_log_limit_keeps_the_start_and_the_end_and_a_follower_misses_nothing(tmp_path):
    lines, followed = [b"%9999d\n" % number for number in range(1000)], b""
    follower = LogReader(tmp_path / "log")
    for some in (lines[:500], lines[500:]):  # The second writer is a successor's.
        writer = LogWriter(tmp_path / "log", limit_mib=1)
        for line in some:
            writer.write(Stream.STDOUT, line)
            followed += output_of(follower)
        writer.close()
    assert followed == b"".join(lines)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2**20
    head, tail = output_of(LogReader(tmp_path / "log")).split(b"<gap>")
    assert (followed.startswith(head), followed.endswith(tail)) == (True, True)
    assert min(len(head), len(tail)) > 2**20 / 3
    assert writer.losses() == ["the log keeps only its start and its end: log_limit is 1 MiB"]


def test_a_log_that_is_deleted_while_it_is_written_comes_back_whole(tmp_path):
    writer = LogWriter(tmp_path / "run/log")
    writer.write(Stream.STDOUT, b"one ")
    shutil.rmtree(tmp_path / "run")
    writer.write(Stream.STDOUT, b"two ")
    writer.restore()
    writer.write(Stream.STDOUT, b"three")
    assert output_of(LogReader(tmp_path / "run/log")) == b"one two three"


@pytest.mark.parametrize("stream", [Stream.STDOUT, Stream.STDERR])
def test_an_excerpt_keeps_both_ends_in_bounded_memory(stream):
    excerpt = Excerpt()
    for chunk in (b"first", *[b"x" * 32_000] * 100, b"last"):
        excerpt.add(stream, chunk)
    assert str(excerpt).startswith("first")
    assert str(excerpt).endswith("last")
    assert len(str(excerpt)) < 400_000
