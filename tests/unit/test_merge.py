"""Moving results into the project loses nothing: not to a kill, a full disk, another job or the user."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import launcher
from launcher.plan import make_plan
from launcher.runs.files.job_files import JobFiles
from launcher.runs.files.submitted import freeze_job
from launcher.runs.record import Record
from launcher.runs.submission import with_runs
from launcher.settings import Settings
from launcher.values import replace


class Sweep:
    """A sweep whose runs have their views. The test writes into those in the runs' place."""

    def __init__(self, project, state, job_id="a1", runs=2):
        keys = {"command": "x >> new.csv", "code": project, "sweep": {"n": list(range(runs))}}
        settings, self.state = Settings("/host", str(state), f"{state}/data"), state
        job = launcher.load(keys)
        draft = Record(job_id, "job", job, 0, code_dir=job.code, output_dir=f"{state}/runs/{job_id}/output")
        code = freeze_job(draft, settings, frozenset(), {}, None)
        self.record = with_runs(replace(draft, code_hash=code.hash), range(1, runs + 1))
        self.views = [state / "runs" / run.id / "code" for run in self.record.runs]
        self.kept = [Path(run.output_dir, "project") for run in self.record.runs]
        self.files = JobFiles(self.record, str(state))
        for run in self.record.runs:
            folders = {"code_dir": job.code, "output_dir": run.output_dir}
            plan = make_plan(run.job, settings, run_id=run.id, image="x", gpu_count=0, **folders)
            self.files.fill(run, self.files.place(run, plan, {}, may_overlay=False))
        time.sleep(0.02)  # A tick of the files' clock, as a container's start takes.

    def finish(self):
        """As any process can, such as a successor."""
        return JobFiles(self.record, str(self.state)).finish(self.record.runs)


def write(folder, files, mode="w"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open(mode) as file:
            file.write(text)


def read(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project", {"train.py": "code", "old.csv": "seed\n0\n", "plot.pdf": "old"})
    return tmp_path / "project"


@pytest.fixture(params=["one file system", "two"])
def state(request, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm" if request.param == "two" else tmp_path) as folder:
        yield Path(folder)


def with_results(sweep):
    for number, view in enumerate(sweep.views, 1):
        write(view, {"best.pt": f"{number}", f"results/{number}.json": "{}", "cache.bin": "same"})
        write(view, {"old.csv": "row\n", "new.csv": f"seed\n{number}\n"}, "a")
    write(sweep.views[0], {"plot.pdf": "new"})
    return sweep


MERGED = {
    "train.py": "code",
    "old.csv": "seed\n0\nrow\nrow\n",
    "new.csv": "seed\n1\n2\n",
    "plot.pdf": "new",
    "results/1.json": "{}",
    "results/2.json": "{}",
    "cache.bin": "same",
}


def test_results_arrive_as_if_the_runs_had_worked_in_the_project(project, state):
    sweep = with_results(Sweep(project, state))
    warnings = sweep.finish()
    assert read(project) == MERGED
    assert [read(folder) for folder in sweep.kept] == [{"best.pt": "1"}, {"best.pt": "2"}]
    assert [each.startswith("several runs wrote best.pt, so") for each in warnings["a1-2"]] == [True]


def is_killed_while(work, at_change):
    """Runs the work in a child, which is killed before its so-manieth change to a file."""
    if (child := os.fork()) == 0:
        changes = itertools.count()

        def on_event(event, arguments):
            is_change = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and arguments[2] & 3)
            if is_change and next(changes) == at_change:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(on_event)
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == signal.SIGKILL


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_changes_nothing_in_the_end(tmp_path, state):
    for step in itertools.count():
        write(project := tmp_path / str(step), {"train.py": "code", "old.csv": "seed\n0\n", "plot.pdf": "old"})
        sweep = with_results(Sweep(project, state, f"a{step}"))
        was_killed = is_killed_while(sweep.finish, step)
        sweep.finish()
        assert (step, read(project)) == (step, MERGED)
        assert [read(folder) for folder in sweep.kept] == [{"best.pt": "1"}, {"best.pt": "2"}]
        if not was_killed:
            break
    assert step > 20


def test_a_kill_while_the_views_are_removed_changes_nothing_either(tmp_path):
    for step in itertools.count():
        write(project := tmp_path / str(step), {"train.py": "code", "old.csv": "seed\n0\n", "plot.pdf": "old"})
        sweep = with_results(Sweep(project, tmp_path / "state", f"a{step}"))
        warnings = sweep.finish()
        was_killed = is_killed_while(partial(sweep.files.remove_working_files, sweep.record.runs), step)
        assert sweep.finish().items() <= warnings.items()
        assert (step, read(project)) == (step, MERGED)
        if not was_killed:
            break
    assert step > 4


@pytest.mark.skipif(os.getuid() != 0 and not os.environ.get("CI"), reason="it mounts a small disk")
def test_on_a_full_disk_the_project_stays_as_it_was_and_the_runs_keep_their_files(tmp_path):
    (project := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", project], check=True)
    try:
        write(project, before := {"old.csv": "seed\n0\n", "best.pt": "old"})
        sweep = Sweep(project, tmp_path / "state", runs=1)
        write(sweep.views[0], {"best.pt": "x" * 100_000})
        write(sweep.views[0], {"old.csv": "row\n" * 25_000}, "a")
        (warning,) = sweep.finish()["a1-1"]
        assert read(project) == before
    finally:
        subprocess.run(["umount", "--lazy", project], check=True)
    assert read(sweep.kept[0]) == {"best.pt": "x" * 100_000, "old.csv": "seed\n0\n" + "row\n" * 25_000}
    assert "cannot move best.pt, old.csv into the project (No space left on device)" in warning


def test_of_jobs_that_end_at_once_each_line_arrives_and_each_checkpoint_is_somewhere(project, state):
    sweeps = [Sweep(project, state, f"a{number}", runs=1) for number in range(8)]
    for number, sweep in enumerate(sweeps):
        write(sweep.views[0], {"best.pt": f"{number}"})
        write(sweep.views[0], {"old.csv": "same\n"}, "a")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(Sweep.finish, sweeps))
    assert read(project)["old.csv"] == "seed\n0\n" + "same\n" * 8
    places = [project, *(sweep.kept[0] for sweep in sweeps)]
    assert sorted(filter(None, (read(folder).get("best.pt") for folder in places))) == list("01234567")


def test_what_the_user_has_changed_stays_and_appended_lines_still_arrive(project, state):
    sweep = Sweep(project, state, runs=1)
    write(sweep.views[0], runs := {"plot.pdf": "run", "train.py": "run", "made.txt": "run", "folder": "run"})
    write(sweep.views[0], {"old.csv": "1\n"}, "a")
    write(project, mine := {"plot.pdf": "me", "train.py": "me", "made.txt": "me", "folder/x": "me", "old.csv": "seed"})
    sweep.finish()
    assert (read(project), read(sweep.kept[0])) == (mine | {"old.csv": "seed\n1\n"}, runs)


def test_a_table_that_runs_write_anew_is_not_taken_for_appended_lines(project, state):
    sweep = Sweep(project, state)
    for number, view in enumerate(sweep.views, 1):
        write(view, {"old.csv": f"seed\n{number}\n", "log.txt": f"{number}\n"})
    sweep.finish()
    assert read(project) == {"train.py": "code", "old.csv": "seed\n0\n", "plot.pdf": "old"}


def test_no_file_moves_through_a_link_that_leads_out_of_the_project(project, state, tmp_path):
    sweep = Sweep(project, state, runs=1)
    write(sweep.views[0], {"out/x": "run"})
    (tmp_path / "elsewhere").mkdir()
    (project / "out").symlink_to(tmp_path / "elsewhere")
    sweep.finish()
    assert (read(tmp_path / "elsewhere"), read(sweep.kept[0])) == ({}, {"out/x": "run"})


def test_a_file_name_that_is_not_utf_8_is_frozen_and_moves_like_any_other(project, state):
    write(project, {(name := os.fsdecode(b"\xe9.py")): "code"})
    sweep = Sweep(project, state, runs=1)
    write(sweep.views[0], {f"{name}.out": read(sweep.views[0])[name]})
    sweep.finish()
    assert read(project)[f"{name}.out"] == "code"
