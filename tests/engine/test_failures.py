"""Every report of a failed run has the line that matters."""

from xml.etree import ElementTree

import pytest

SCRIPT = """import atexit, sys
from layers import build
atexit.register(print, "logger: all is synced, goodbye")
build(sys.argv[1])
"""
LAYERS = """def build(name):
    if name.startswith("width"):
        raise ValueError(f"<{name}> is too wide")
    return {"gcn": 1}[name]
"""
LINE, WHERE = "KeyError: 'gta'", "layers.py:4"


@pytest.fixture
def project(box, cpu_image):
    (box.dir / "train.py").write_text(SCRIPT)
    (box.dir / "layers.py").write_text(LAYERS)
    return lambda keys: box.job(f"image: pyg-launch-cpu\n{keys}")


def test_every_report_has_the_line_and_the_place(box, project):
    job = project(f"command: python3 train.py gta\nnotify: cat >{box.root}/notified")
    summary, junit = box.root / "summary", box.root / "junit.xml"
    ended = box.launch(job, "--junit", junit, env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary)})
    assert f"launch: failure: {LINE}\n  at {WHERE}\nlaunch: observed: cuda:0 = GPU " in ended.stderr
    (record,) = box.launch("history", "--json").json
    assert record["failure"] == {"line": LINE, "where": WHERE}
    assert "free on the output's disk" in record["observed"]
    reports = {
        "wait": box.launch("wait", record["id"]).stderr,
        "show": box.launch("show", record["id"]).stdout,
        "history": box.launch("history").stdout,
        "junit": ElementTree.parse(junit).find(".//failure").get("message"),
        "summary": summary.read_text(),
        "notification": (box.root / "notified").read_text(),
    }
    assert [name for name, text in reports.items() if LINE not in text or WHERE not in text] == []


def test_a_sweep_groups_its_failures_by_their_lines(box, project):
    ended = box.launch(project("command: python3 train.py ${{ m }}\nsweep: {m: [gta, width1, gcn, width20]}"), "--json")
    sweep = ended.json["id"]
    assert ended.json["failure"] == {"line": "ValueError: <width1> is too wide", "where": "layers.py:3"}
    assert (
        f"failure: 2 runs failed, such as {sweep}-2:\n    ValueError: <width1> is too wide (layers.py:3)\n"
        f"  {sweep}-1 failed:\n    {LINE} ({WHERE})\n"
    ) in ended.stderr


def test_the_line_holds_no_secret(box, project):
    job = project('command: python3 train.py "$TOKEN"\nsecrets: [TOKEN]')
    assert box.launch(job, "--json", env={"TOKEN": "hunter2hunter2"}).json["failure"]["line"] == "KeyError: '***'"


def test_a_failed_prepare_has_its_own_line(box, project):
    job = project("command: 'true'\nprepare: python3 train.py gta")
    assert box.launch(job, "--json").json["failure"] == {"line": LINE, "where": WHERE}


def test_a_missing_module_of_the_project_is_named_with_a_cure_that_works(box, project):
    (box.dir / "tools").mkdir()
    (box.dir / "train.py").rename(box.dir / "tools/train.py")
    job = project("command: python3 tools/train.py gcn")
    assert "env: {PYTHONPATH: /workspace/project}" in box.launch(job, "--json").json["diagnosis"]["hint"]
    assert box.launch(job, "--set", "env.PYTHONPATH=/workspace/project").returncode == 0
