"""The hook for the end of a job."""

import json
import time
from pathlib import Path

import pytest

from launcher.job import Job
from launcher.runs import notify
from launcher.runs.record import Record
from launcher.values import replace
from tests.bench import until
from tests.ci.runner import LAUNCH, Step


def heard(box):
    return [json.loads(line) for line in (box.dir / "heard").read_text().splitlines()]


def test_the_hook_gets_the_final_record_in_the_job_files_folder(box):
    box.job("command: exit 3\ngpus: 0\nnotify: cat >> heard")
    result = box.launch(box.dir / "job.yaml", "--json", cwd="/")
    assert (result.returncode, result.json["state"]) == (3, "failed")
    assert heard(box) == [result.json]


def test_a_hook_from_the_settings_hears_of_a_sweep_once(box):
    box.config.write_text("notify: [tee, -a, heard]")
    box.job("command: 'true'\ngpus: 0\nsweep: {seed: [1, 2]}")
    assert box.launch("job.yaml").returncode == 0
    (sweep,) = heard(box)
    assert [run["state"] for run in sweep["runs"]] == ["succeeded"] * 2


def test_the_hook_hears_of_a_cancelled_step(box):
    box.job("command: touch up; sleep 3600\ngpus: 0\nnotify: until test -e go; do sleep 0.1; done; cat >heard")
    step = Step(box, f"exec {LAUNCH} job.yaml")
    until((box.dir / "up").exists)
    step.cancel()
    step.kill_orphans()
    (box.dir / "go").touch()
    until(lambda: not box.processes())
    assert [record["state"] for record in heard(box)] == ["cancelled"]


@pytest.mark.parametrize(
    ("hook", "warning"),
    [("echo $HOOK_URL; echo $HOOK_URL >&2; exit 7", "exit 7"), ("[./absent]", "cannot start: ./absent")],
)
def test_a_failing_hook_is_only_a_warning(box, hook, warning):
    box.job(f"command: 'true'\ngpus: 0\nnotify: {hook}")
    result = box.launch("job.yaml", "--json", env={"HOOK_URL": "hush-hush"})
    assert (result.returncode, result.json["state"]) == (0, "succeeded")
    assert warning in result.stderr
    assert warning in result.json["warnings"][-1]
    assert "hush-hush" not in result.stdout + result.stderr


def test_a_hook_that_hangs_is_stopped_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(notify, "TIMEOUT_S", 1)
    job = Job(str(tmp_path / "job.yaml"), "job", str(tmp_path), "true")
    job = replace(job, notify="sleep 3600 & echo $! >pid; wait")
    assert "stopped" in notify.notify(Record("1", "job", job, time.time()))
    until(lambda: not Path(f"/proc/{(tmp_path / 'pid').read_text().strip()}/cwd").exists())
