"""What jobs have to do with each other, by their records: output folders, `--after`, and what `clean` keeps."""

import os
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest

from launcher.api import cleaning
from launcher.api.rerun import rerun
from launcher.api.submit import submission_for
from launcher.errors import LaunchError
from launcher.job import Job
from launcher.runs import pending
from launcher.runs.outputs import check_output
from launcher.runs.paths import RunFolder, pending_dir
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.runs.submission import draft_record, with_runs
from launcher.values import replace

OK, FAILED, RUNNING = "succeeded", "failed", "running"


class State:
    """A state folder with records that no back end has made."""

    def __init__(self, root):
        self.dir, self.job = str(root / "state"), Job("", "job", str(root), "true")
        self.history, self._clock = History(self.dir), count(1)

    def draft(self, job_id, **fields):
        fields = {"output_dir": str(RunFolder(self.dir, job_id).output), "job": self.job} | fields
        return Record(**{"id": job_id, "name": job_id, "submitted_at": next(self._clock)} | fields)

    def add(self, job_id, state=OK, **fields):
        return self._save(self.draft(job_id, state=state, **fields))

    def sweep(self, job_id, states, env=None, **fields):
        """Add a sweep of three points, with the runs that `states` has by their numbers."""
        job = replace(self.job, sweep={"n": ("1", "2", "3")}, env=env or {})
        sweep = with_runs(self.draft(job_id, job=job, **fields), states)
        state = next(each for each in (RUNNING, FAILED, OK) if each in states.values())
        runs = tuple(replace(run, state=states[run.number]) for run in sweep.runs)
        return self._save(replace(sweep, name=job_id, state=state, runs=runs))

    def _save(self, record):
        self.history.save(record.self_and_runs)
        for each in record.self_and_runs:
            os.makedirs(each.output_dir, exist_ok=True)
            os.makedirs(RunFolder(self.dir, each.id).path, exist_ok=True)
        return record

    def inputs(self, job):
        return {
            mount.target.removeprefix("/workspace/input/"): os.path.relpath(mount.source, f"{self.dir}/runs")
            for mount in job.inputs
        }

    def after(self, name):
        submission = submission_for(self.job, {"after": [name]})
        return submission.after, self.inputs(submission.job)

    def folders(self):
        return sorted(os.listdir(f"{self.dir}/runs"))


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("LAUNCH_CONFIG", "/dev/null")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setattr("launcher.api.rerun.submit_to_backend", draft_record)
    return State(tmp_path)


def refusal(state, output, after=()):
    try:
        check_output(state.draft("new", output_dir=str(output), after=after), state.dir)
    except LaunchError as error:
        return error.message
    return ""


@pytest.mark.parametrize(
    ("output", "after", "refused_for"),
    [
        ("o/one", (), "a"),
        ("o/one/inner", (), "a"),
        ("o", (), "a"),
        ("o/one2", (), ""),
        ("o/ended", (), ""),
        ("o/one", ("a",), ""),
        ("o/one", ("b",), ""),
        ("o/two", ("a",), "b"),
        ("grid", (), "s"),
        ("grid/2", (), "s"),
        ("grid/1", (), ""),
        ("grid/2", ("s-2",), ""),
        ("grid", ("s-2",), "s"),
    ],
)
def test_whose_output_folder_is_in_the_way(state, tmp_path, output, after, refused_for):
    state.add("a", RUNNING, output_dir=f"{tmp_path}/o/one")
    state.add("b", "queued", output_dir=f"{tmp_path}/o/two", after=("a",))
    state.add("c", output_dir=f"{tmp_path}/o/ended")
    state.sweep("s", {1: FAILED, 2: RUNNING}, output_dir=f"{tmp_path}/grid")
    assert refusal(state, tmp_path / output, after).partition(" ")[0] == refused_for


def test_a_submission_under_way_has_its_output_folder(state, tmp_path):
    state.add("a")
    with pending.submitting(state.dir, state.draft("b", output_dir=f"{tmp_path}/out")):
        assert "(b) is queued" in refusal(state, tmp_path / "out")
    assert refusal(state, tmp_path / "out") == ""


def test_a_job_that_was_just_removed_is_not_resumed(state):
    old = state.add("a")
    cleaning.remove(cleaning.old_runs(0))
    assert "was removed" in refusal(state, old.output_dir)


@pytest.mark.parametrize(
    ("first", "reruns", "taken"),
    [
        (RUNNING, [], "p"),
        (OK, [OK], "p"),
        (FAILED, [], "p"),
        (FAILED, [FAILED], "p"),
        (FAILED, [OK, FAILED], "r0"),
        (FAILED, [OK, RUNNING], "r1"),
    ],
)
def test_a_rerun_waits_for_the_earlier_job_or_for_its_rerun(state, first, reruns, taken):
    state.add("p", first)
    child = state.add("c", "cancelled", after=("p",))
    for number, each in enumerate(reruns):
        state.add(f"r{number}", each, rerun_of="p", job=replace(state.job, env={"BATCH": "1"}))
    again = rerun(rerun(child))
    assert (again.after, state.inputs(again.job)) == ((taken,), {"p": f"{taken}/output"})


def test_after_replaces_the_jobs_that_a_rerun_would_wait_for(state):
    state.add("p"), state.add("q")
    again = rerun(rerun(state.add("c", after=("p",))), after=["q"])
    assert (again.after, state.inputs(again.job)) == (("q",), {"q": "q/output"})


def test_a_rerun_keeps_the_input_of_a_job_without_a_record(state):
    state.add("p")
    child = rerun(state.add("c", after=("p",)))
    state.history.forget("p")
    again = rerun(child)
    assert (again.after, state.inputs(again.job)) == ((), {"p": "p/output"})


def test_a_rerun_on_another_back_end_keeps_the_input(state):
    state.add("p")
    again = rerun(state.add("c", after=("p",)), on="slurm")
    assert (again.after, state.inputs(again.job)) == ((), {"p": "p/output"})


@pytest.mark.parametrize("named", ["s", "r"])
@pytest.mark.parametrize("second", [OK, RUNNING])
def test_after_a_completed_sweep_has_all_its_runs(state, named, second):
    state.sweep("s", {1: OK, 2: FAILED, 3: OK})
    state.sweep("r", {2: second}, rerun_of="s")
    assert state.after(named) == (("r",), {named: "s/output", f"{named}/2": "r/output/2"})


def test_a_rerun_of_one_run_fills_in_too(state):
    run = state.sweep("s", {1: OK, 2: FAILED, 3: OK}).runs[1]
    state.add("r", job=run.job, parameters=run.parameters, rerun_of="s", rerun_of_run=run.id)
    assert state.after("s") == (("r",), {"s": "s/output", "s/2": "r/output"})
    assert state.after("s-2") == (("r",), {"job": "r/output"})


@pytest.mark.parametrize(
    ("runs", "env", "taken"),
    [({2: OK}, {}, "s"), ({2: OK, 3: OK}, {"LR": "1"}, "s"), ({1: OK, 2: OK, 3: OK}, {"LR": "1"}, "r")],
    ids=["incomplete", "other settings", "complete by itself"],
)
def test_which_reruns_complete_a_sweep(state, runs, env, taken):
    state.sweep("s", {1: OK, 2: FAILED, 3: FAILED})
    state.sweep("r", runs, env, rerun_of="s")
    assert state.after("s") == ((taken,), {"s": f"{taken}/output"})


@pytest.mark.parametrize("recent", ["s", "r2"])
def test_clean_keeps_a_sweep_and_its_reruns_together(state, recent):
    for name in ("s", "r1", "r2"):
        rerun_of = None if name == "s" else "s"
        state.sweep(name, {1: FAILED}, rerun_of=rerun_of, finished_at=time.time() if name == recent else 1)
    state.add("other")
    assert [run.id for run in cleaning.old_runs(3600).runs] == ["other"]


def test_clean_keeps_what_came_into_use_after_the_listing(state):
    state.sweep("s", {1: FAILED}), state.sweep("r", {1: OK}, rerun_of="s")
    resumed, _, _ = state.add("a"), state.add("b"), state.add("unused")
    old = cleaning.old_runs(0)
    state.add("ended", output_dir=resumed.output_dir, submitted_at=time.time())
    with pending.submitting(state.dir, state.draft("new", rerun_of="s", after=("b",))):
        assert [run.id for run in cleaning.remove(old)] == ["unused"]
    assert state.folders() == ["a", "b", "ended", "r", "r-1", "s", "s-1"]


def test_clean_reports_progress_and_looks_again_between_batches(state, monkeypatch):
    monkeypatch.setattr(cleaning, "BATCH_S", 0)
    oldest, _, _ = map(state.add, "abc")
    counts = []

    def on_progress(done):
        counts.append(done)
        state.add("new", RUNNING, output_dir=oldest.output_dir)

    cleaning.remove(cleaning.old_runs(0), on_progress)
    assert (counts, state.folders()) == ([1, 2], ["a", "new"])


def test_many_records_are_deleted_at_once(state):
    ids = [f"j{number}" for number in range(450)]
    state.history.save(map(state.draft, ids))
    state.history.forget(*ids[1:])
    assert [record.id for record in state.history.newest_first()] == ["j0"]


KILLED = """
import os, sys
from launcher.job import Job
from launcher.runs import pending
from launcher.runs.record import Record
with pending.lock(sys.argv[1]), pending.submitting(sys.argv[1], Record("k", "k", Job("", "k", "", "true"), 9e9)):
    os.makedirs(sys.argv[1] + "/runs/k/code")
    os.makedirs(sys.argv[1] + "/runs/k/output")
    os._exit(0)
"""


@pytest.mark.parametrize("fate", ["killed", "output", "log", "recorded", "other host"])
def test_clean_removes_a_folder_without_a_record_only_if_its_launch_was_killed_here(state, fate):
    subprocess.run([sys.executable, "-c", KILLED, state.dir], check=True, cwd=Path(__file__).parents[2])
    folder, drafts = RunFolder(state.dir, "k"), pending_dir(state.dir)
    {
        "killed": lambda: None,
        "output": (folder.output / "model").touch,
        "log": folder.log.touch,
        "recorded": lambda: state.add("k", finished_at=time.time()),
        "other host": lambda: drafts.parent.rename(drafts.parent.with_name("other")),
    }[fate]()
    cleaning.remove(cleaning.old_runs(3600))
    assert state.folders() == ([] if fate == "killed" else ["k"])
    assert list(drafts.glob("*")) == []
