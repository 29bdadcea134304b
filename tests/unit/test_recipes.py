"""Which edits make another recipe of `prepare`, and whose result a job gets."""

import shutil
import subprocess
from itertools import count
from pathlib import Path

import pytest

from launcher.job import DATA_DIR, Job, Mount, Prepare
from launcher.plan.cache import prepare_once, prepared_mounts
from launcher.plan.recipe import recipe_of
from launcher.values import replace


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)


def recipe(folder, command, **keys):
    return recipe_of(Prepare(command, "splits"), Job("", "job", "/elsewhere", "true", **keys), str(folder))


@pytest.mark.parametrize(
    ("command", "files", "edited", "counts"),
    [
        ("sh prep.sh", {}, "prep.sh", True),
        (("python", "/workspace/project/a/prep.py"), {}, "a/prep.py", True),
        ("cd tools && ./prep", {"tools/prep": "#!/bin/sh\n"}, "tools/prep", True),
        ("echo y | python prep.py --config=split.json", {}, "split.json", True),
        ("make data", {}, "Makefile", True),
        ("python -m data.split", {}, "data/split.py", True),
        ("python -m data", {}, "data/__main__.py", True),
        ("python -c 'import split'", {}, "split.py", True),
        ("sh a/prep.sh", {"a/prep.sh": '. "$(dirname "$0")/lib.sh"'}, "a/lib.sh", True),
        ("sh prep.sh", {"prep.sh": "python $PWD/a.py", "a.py": "from lib import (\n  b,\n  c)"}, "lib/c.py", True),
        ("python -m p.q.a", {"p/q/a.py": "from ..b import *"}, "p/b.py", True),
        ("python -m p.a", {"p/a.py": "from . import b"}, "p/b.py", True),
        ("python prep.py", {"prep.py": "load('split.yaml')"}, "split.yaml", True),
        ("sh prep.sh", {"prep.sh": "true"}, "train.py", False),
        ("sh prep.sh", {"prep.sh": "# For train.py\necho 'Now run train.py'"}, "train.py", False),
        ("python prep.py", {"prep.py": '"""For train.py"""\nprint("Run train.py")'}, "train.py", False),
        ("python prep.py", {"prep.py": "split('train')"}, "train.py", False),
        ("python prep.py", {"prep.py": "open('stats.json', 'w')"}, "stats.json", False),
        ("python prep.py > stats.json", {}, "stats.json", False),
        ("python prep.py | tee log", {}, "log", False),
    ],
)
def test_which_edits_make_another_recipe(tmp_path, command, files, edited, counts):
    files = {edited: ""} | files
    before = recipe(write(tmp_path, files), command)
    after = recipe(write(tmp_path, {edited: files[edited] + "\n1"}), command)
    assert (before != after) == counts


@pytest.mark.parametrize(("name", "counts"), [("SEED", True), ("LR", False)])
def test_only_the_variables_that_a_script_names_count(tmp_path, name, counts):
    write(tmp_path, {"prep.py": "os.environ['SEED']"})
    one, other = (recipe(tmp_path, "python prep.py", env={name: value}) for value in "12")
    assert (one != other) == counts


def test_a_mounted_script_counts(tmp_path):
    mounts = [(Mount(write(tmp_path / text, {"prep.sh": text}), "/tools"),) for text in "ab"]
    assert len({recipe(tmp_path, "sh /tools/prep.sh", mounts=each) for each in mounts}) == 2


class Cache:
    """A dataset cache whose `prepare` steps run on the host."""

    def __init__(self, root):
        self.root, self.path, self.runs, self._numbers = root, root / "data", 0, count()

    def submit(self, project, value, creates="splits"):
        """Prepare a job whose script writes this value. Return a function that reads it as a run would."""
        code = write(self.root / project, {"prep.sh": f"mkdir -p $1/splits; printf {value} > $1/splits/f"})
        job = Job("", "job", code, "true", prepare=Prepare("sh prep.sh", creates))
        noted = self.root / f"recipe-{next(self._numbers)}"
        prepare_once(job, "image", str(self.path), code, noted, self._run, lambda _: None)

        def read(place=DATA_DIR):
            data = {DATA_DIR: Mount(str(self.path), DATA_DIR)}
            added = prepared_mounts(replace(job, data_at=("/x",)), data, code, noted).get(f"{place}/{creates}")
            found = Path(added.source) if added else self.path / (creates or "splits")
            return (found if found.is_file() else found / "f").read_text()

        return read

    def _run(self, step, key):
        self.runs += 1
        return subprocess.call(["sh", "prep.sh", step.mounts[-1].source], cwd=step.code), ""


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path)


@pytest.mark.parametrize("creates", ["splits", "splits/f"])
def test_each_recipe_runs_once_and_its_jobs_get_its_result(cache, creates):
    jobs = [cache.submit(project, value, creates) for project, value in zip("abcd", "1212", strict=True)]
    assert [read() for read in jobs] == list("1212")
    assert [read("/x") for read in jobs] == list("1212")
    assert cache.runs == 2


def test_a_job_keeps_its_result_when_the_script_is_edited(cache):
    jobs = [cache.submit("a", value) for value in "123"]
    assert [read() for read in jobs] == list("123")


def test_what_a_job_adds_to_a_dataset_leaves_it_its_recipes(cache):
    cache.submit("a", "1")
    write(cache.path, {"splits/processed": ""})
    assert cache.submit("b", "2")() == "2"


@pytest.mark.parametrize("earlier", ["", "12"])
def test_a_dataset_copied_in_by_hand_counts_for_every_recipe(cache, earlier):
    for value in earlier:
        cache.submit("a", value)
    shutil.rmtree(cache.path / "splits", ignore_errors=True)
    write(cache.path, {"splits/f": "by hand"})
    assert [cache.submit("a", value)() for value in "123"] == ["by hand"] * 3
    assert cache.runs == len(earlier)


def test_a_deleted_dataset_is_prepared_again_by_any_recipe(cache):
    cache.submit("a", "1"), cache.submit("b", "2")
    shutil.rmtree(cache.path / "splits")
    assert [cache.submit("b", "2")(), cache.submit("a", "1")(), cache.runs] == ["2", "1", 4]


def test_a_plain_step_runs_again_after_each_edit(cache):
    assert [cache.submit("a", value, creates=None)() for value in "1121"] == list("1121")
    assert cache.runs == 3
