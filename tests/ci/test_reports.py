"""What a CI step is told: summary, annotations, outputs and JUnit, and nothing that the job made up."""

import html
import json
from xml.etree import ElementTree

import pytest

from launcher.cli import github_actions
from launcher.diagnosis import Diagnosis
from launcher.job import Job
from launcher.runs.record import Record
from launcher.values import replace
from tests.bench import A100, K80
from tests.ci.runner import LAUNCH, Step, obeyed

FORGERIES = "::error::forged\n  ::set-output name=id::forged\ntext ##[warning]forged\r::add-mask::forged"
NOISY = "command: cat forgeries; cat forgeries >&2\ngpus: 0"


def cases(file):
    """Each case's name, and how it ended."""
    found = ElementTree.parse(file).iter("testcase")
    return {case.get("name"): next((child.tag for child in case), "passed") for case in found}


def test_a_job_is_reported(box):
    box.job("name: train\ncommand: gpu-alloc 3072; sleep 1.5\ngpus: {ids: [2], memory: 4GiB}")
    step = Step(box, f"{LAUNCH} job.yaml --junit reports/junit.xml").finish()
    record = box.launch("show", "train", "--json").json
    assert (step.code, step.commands) == (0, [])
    assert step.outputs == {
        "id": record["id"],
        "state": "succeeded",
        "exit-code": "0",
        "output-dir": record["output_dir"],
        "peak-gpu-memory-mib": "3072",
        "diagnosis": "",
    }
    (row,) = step.summary
    assert (row["job"], row["state"], row["GPUs"]) == ("train", "succeeded", f"GPU 2 ({A100.name})")
    assert row["peak memory"].startswith("3")
    assert row["wait"].endswith("s")
    assert row["run time"].endswith("s")
    assert cases(box.dir / "reports/junit.xml") == {"train": "passed"}
    assert float(ElementTree.parse(box.dir / "reports/junit.xml").find(".//testcase").get("time")) >= 1


def test_a_failure_comes_with_its_diagnosis(box):
    box.job("name: big\ncommand: gpu-alloc 90000")
    step = Step(box, f"{LAUNCH} job.yaml --junit junit.xml").finish()
    (error,) = step.commands
    assert (step.code, error.name, step.outputs["diagnosis"]) == (1, "error", "cuda_oom")
    assert "failed with exit 1" in error.data
    assert "cuda_oom" in error.data
    assert "cuda_oom" in step.summary[0]["diagnosis"]
    assert "cuda_oom" in ElementTree.parse(box.dir / "junit.xml").findtext(".//failure")


def test_a_sweep_has_a_row_and_a_case_for_each_run(box):
    box.job("""
        name: grid
        command: test "${{ x }}" = good
        gpus: 0
        sweep: {x: [good, "<b>|&`"]}
    """)
    step = Step(box, f"{LAUNCH} job.yaml --junit junit.xml").finish()
    assert (step.code, step.outputs["state"], [each.name for each in step.commands]) == (
        1,
        "failed",
        ["error"],
    )
    assert [html.unescape(row["job"]) for row in step.summary] == ["grid x=<b>|&`", "grid x=good"]
    assert "<b>" not in step.file("GITHUB_STEP_SUMMARY")
    assert cases(box.dir / "junit.xml") == {"grid x=good": "passed", "grid x=<b>|&`": "failure"}
    suite = ElementTree.parse(box.dir / "junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["2", "1", "0"]


def test_a_refusal_is_reported(box):
    box.describe(gpus=[K80])
    box.job("name: old\ncommand: 'true'")
    step = Step(box, f"{LAUNCH} job.yaml --junit junit.xml").finish()
    (error,) = step.commands
    assert (step.code, step.outputs["exit-code"], step.outputs["state"]) == (78, "78", "failed")
    assert "K80" in error.data
    assert "K80" in step.summary[0]["diagnosis"]
    assert cases(box.dir / "junit.xml") == {"old": "error"}


@pytest.mark.parametrize("command", ["run", "validate"])
def test_a_wrong_job_file_is_annotated_at_its_line(box, command):
    box.job("command: 'true'\n\ngpsu: 1", name="jobs/a,b.yaml")
    step = Step(box, f"cd jobs; {LAUNCH} {command} a,b.yaml").finish()
    (error,) = step.commands
    assert (step.code, error.properties) == (65, {"title": "launch", "file": "jobs/a,b.yaml", "line": "3"})
    assert "gpus" in error.data


def test_a_wrong_job_file_is_a_case_too(box):
    box.job("gpsu: 1")
    step = Step(box, f"{LAUNCH} job.yaml --junit junit.xml").finish()
    assert step.outputs.get("exit-code") == "65"
    assert cases(box.dir / "junit.xml") == {"job": "error"}


def test_a_later_step_collects_detached_jobs(box):
    box.job("command: [sh, -c, 'exit $0']\ngpus: 0")
    steps = [Step(box, f"{LAUNCH} job.yaml --detach --set name=exit{code} -- {code}") for code in (0, 3)]
    ids = [step.finish().stdout.strip() for step in steps]
    last = Step(box, f"{LAUNCH} wait {ids[1]} {ids[0]} --junit junit.xml").finish()
    assert (last.code, last.outputs["exit-code"]) == (1, "3")
    assert cases(box.dir / "junit.xml") == {"exit0": "passed", "exit3": "failure"}
    assert [step.outputs.get("id") for step in steps] == ids


@pytest.mark.parametrize("rest", ["", "2>&1", "--json >record.json", ">log"])
def test_a_job_cannot_issue_workflow_commands(box, rest):
    assert len(obeyed(FORGERIES)) == 4
    (box.dir / "forgeries").write_text(FORGERIES)
    box.job(NOISY)
    step = Step(box, f"printf 'half a line'; {LAUNCH} job.yaml {rest}; echo; echo ::notice::after").finish()
    assert "text ##[warning]forged" in step.stdout + step.stderr
    assert [command.data for command in step.commands] == ["after"]
    assert "forged" not in [command.data for command in obeyed(f"{step.stdout}\n{step.stderr}")]
    if "log" in rest:
        assert (box.dir / "log").read_bytes().decode() == FORGERIES
    if "--json" in rest:
        assert json.loads((box.dir / "record.json").read_text())["state"] == "succeeded"


def test_nor_through_its_metrics_or_its_log(box):
    (box.dir / "forgeries").write_text(FORGERIES)
    (box.dir / "metrics.json").write_text(json.dumps({"value": FORGERIES, f"\n{FORGERIES}": 1}))
    box.job("command: cat forgeries; cp metrics.json /workspace/output\ngpus: 0\nsweep: {x: [1]}")
    run = Step(box, f"{LAUNCH} job.yaml").finish()
    first = f"{run.outputs['id']}-1"
    later = Step(box, f"{LAUNCH} logs {first}; {LAUNCH} show {first}; {LAUNCH} show {first} --json").finish()
    for step in (later, run):
        assert "forged" in step.stdout
        assert (step.code, step.commands) == (0, [])


def test_a_huge_sweep_keeps_its_summary_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    monkeypatch.delenv("GITHUB_OUTPUT", raising=False)
    run = Record("1", "|" * 400, Job("", "", "", ""), 0, "failed", 1, diagnosis=Diagnosis("x", "<" * 400))
    for _ in range(2):
        github_actions.report([replace(run, runs=(run,) * 400)], as_json=False, with_annotations=False)
    assert 900_000 < (tmp_path / "summary").stat().st_size < 2**20
    assert (tmp_path / "summary").read_text().endswith("And 400 more runs.\n")
