"""The tutorial and the how-tos, typed into a shell on the test bench.

A `yaml` block that starts with `# PATH` is a file to write. In a `console` block, each command must print what follows
it, apart from what differs from run to run, and `…` stands for any text. `sh` blocks are not run: they need a real GPU,
another machine or sudo.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bench import A100, until
from tests.bench.runs import HOLD, detach, reaches

ROOT = Path(__file__).parents[2]
CORA = Path(os.environ.get("CORA_DIR") or ROOT.parent / "shared/data/cora")
VARYING = {
    "ID": r"\b[0-9a-f]{8}\b",
    "DATE": r"\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?",
    "TIME": r"\b(\d+(\.\d)?[dhms])+\b",
    "FRACTION": r"\b\d+\.\d ± \d+\.\d|\b[01]\.\d{1,4}\b|(?<=accuracy=)[\d.]+",
    "DATASET": r"\b(Cora|generated)\b",
}
SHOWS_PROGRESS = ("launch status", "launch logs", "launch usage")
"""A reader types these a moment after the last command, so they are repeated until the job has come that far."""


def sections(page):
    parts = re.split(r"(?m)^## (.*)\n", (ROOT / "docs" / page).read_text())
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def stable(text):
    for name, pattern in VARYING.items():
        text = re.sub(pattern, name, text)
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines())


def matches(shown, printed):
    lines = stable(shown).splitlines(keepends=True)
    patterns = (r"(.*\n)*?" if line == "…\n" else re.escape(line).replace("…", ".*") for line in lines)
    return re.fullmatch("".join(patterns), stable(printed))


class Reader:
    """Follows the manual on a box, and keeps each command's result."""

    def __init__(self, box):
        self.box = box
        self.folder = box.dir
        self.results = []

    def follow(self, text):
        for language, block in re.findall(r"(?ms)^```(yaml|console)\n(.*?)^```", text):
            if language == "yaml":
                path = re.match(r"# (\S+)\n", block)[1]
                (self.box.config if path.startswith("/etc/") else self.folder / path).write_text(block)
                continue
            for step in re.split(r"(?m)^\$ ", block)[1:]:
                self.type(*step.split("\n", 1))
        return [result.returncode for result in self.results]

    def type(self, line, shown):
        if line.startswith("cd "):
            self.folder /= line.removeprefix("cd ")
            return
        self.results.append(None)

        def prints_what_is_shown():
            env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": 140}
            options = {"cwd": self.folder, "env": env, "stderr": subprocess.STDOUT, "timeout": 280}
            self.results[-1] = self.box.run(["bash", "-c", line], **options)
            return matches(shown, self.results[-1].stdout)

        try:
            until(prints_what_is_shown, 30 if line.startswith(SHOWS_PROGRESS) else 0)
        except TimeoutError:
            pytest.fail(f"$ {line}\n{self.results[-1].stdout}\nThe manual shows:\n{shown}")


@pytest.mark.timeout(600)
def test_the_tutorial_leads_from_an_empty_folder_to_a_table(box, cpu_image):
    box.no_driver()
    raw = Path(box.env["LAUNCH_DATA_DIR"], "Planetoid/Cora/raw")
    for file in CORA.rglob("ind.cora.*"):
        raw.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, raw)
    assert set(Reader(box).follow((ROOT / "docs/tutorial.md").read_text())) == {0}
    rows = box.launch("results", "rates", "--mean-over", "seed", "--json").json
    assert {str(row["parameters"]["lr"]): row["states"] for row in rows} == {
        "0.01": {"succeeded": 2},
        "0.05": {"succeeded": 2},
    }
    assert min(row["metrics"]["test_accuracy"]["mean"] for row in rows) > 0.5


RECIPES = set()


def recipe(page, heading):
    """Marks the test of one section. Its fixture `follow` follows that section, and returns the exit codes."""
    RECIPES.add((page, heading))
    marks = [pytest.mark.alone] if "$ launch status" in sections(page)[heading] else []
    return pytest.mark.parametrize("section", [pytest.param((page, heading), id=page, marks=marks)])


@pytest.fixture
def follow(box, section):
    """The bench's image has no Python, so its `python` is a shell, and `train.py` a script that holds GPU memory."""
    page, heading = section
    box.describe("580.65.06", [A100] * (2 if page == "admin.md" else 1))
    python = box.root / "python"
    python.write_text('#!/bin/sh\nexec sh "$@"\n')
    python.chmod(0o755)
    (box.root / "config.d").mkdir()
    (box.root / "config.d/python.yaml").write_text(f"mounts: ['{python}:/usr/local/bin/python:ro']")
    box.job(f"gpu-alloc 14000; echo 'Epoch: 001'; echo 'Epoch: 002'; gpu-work light 600 & {HOLD}", "train.py")
    return lambda: Reader(box).follow(sections(page)[heading])


def record(box, name):
    return box.launch("show", name, "--json").json


@recipe("how-to.md", "Leave a job running")
def test_a_detached_job_is_seen_and_cancelled(box, follow):
    assert follow() == [0, 0, 0, 0]
    assert record(box, "sage")["state"] == "cancelled"


@recipe("how-to.md", "Let the launcher choose the share")
def test_the_second_run_gets_a_learnt_share(box, follow):
    box.job("gpu-alloc 7000; gpu-work heavy 2", "train.py")
    assert follow() == [0, 0, 0]
    second, first = box.launch("history", "--json").json
    assert first["gpu_memory_mib"] is None
    assert 7000 < second["gpu_memory_mib"] < 9000


@recipe("how-to.md", "Change a job that waits")
def test_a_waiting_job_starts_once_it_asks_for_less(box, follow):
    reaches(box, detach(box, box.job("command: python train.py\ngpus: {memory: 24GiB}", "sage.yaml")), "running")
    assert follow() == [0, 0, 0]
    assert reaches(box, record(box, "gat")["id"], "running").gpu_memory_mib == 10240


@recipe("how-to.md", "Go on from a checkpoint")
def test_a_rerun_finds_the_checkpoint(box, follow):
    script = """
        cd /workspace/output
        if [ -e checkpoint ]; then echo 'Loaded the checkpoint'; else echo 'Saved a checkpoint' >&2; fi
        touch checkpoint
        gpu-alloc $((${BATCH_SIZE:-1024} * 48))
    """
    box.job(script, "train.py")
    assert follow() == [1, 0]


@recipe("how-to.md", "Run one job after another")
def test_a_job_reads_the_output_of_the_one_before(box, follow):
    assert follow() == [0, 0]
    assert record(box, "train")["after"] == [record(box, "preprocess")["id"]]


@recipe("admin.md", "Set up the machine")
def test_the_doctor_passes_a_ready_host(follow):
    assert follow() == [0]


@recipe("admin.md", "Set rules for everybody")
def test_the_sites_rules_refuse_a_job_that_is_too_long(follow):
    assert follow() == [78]


@recipe("admin.md", "Close cards for maintenance")
def test_a_card_is_drained_and_opened_again(box, follow):
    assert follow() == [0, 0, 0]
    assert [gpu["drained"] for gpu in box.launch("status", "--json").json["gpus"]] == [False, False]


@recipe("admin.md", "See who has used how much")
def test_usage_counts_a_job_that_has_run(box, follow):
    assert box.launch("--", "true").returncode == 0
    assert follow() == [0]


def test_every_section_with_commands_has_a_test():
    pages = ("how-to.md", "admin.md")
    with_commands = {(page, name) for page in pages for name, text in sections(page).items() if "```console" in text}
    assert with_commands == RECIPES
