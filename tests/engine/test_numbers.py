"""A job's objective, the rerun of its best settings, and what its output folder says of it."""

import json
from pathlib import Path

TUNE = """
    name: tune
    gpus: 0
    command: |
      echo Epoch: 1 Val: 1 Test: 1
      echo Epoch: 2 Val: $((5 + (${{ size }} == ${{ model.best }}))) Test: $((${{ size }} * 10 + ${{ trial }}))
      echo Epoch: 3 Val: 2 Test: 99
    sweep: {model: [{name: a, best: 2}, {name: b, best: 1}], size: [1, 2], trial: [0]}
    metrics: {epoch: 'Epoch: {number}', val: 'Val: {number}', test: 'Test: {number}'}
    objective: {max: val}
"""


def test_the_winners_run_again_with_more_seeds_and_give_the_table(box):
    first = box.launch(box.job(TUNE), "--json").json
    assert (first["runs"][0]["metrics"], first["runs"][0]["best_step"]) == ({"epoch": 2, "val": 5, "test": 10}, 2)
    again = box.launch(
        "rerun", "tune", "--best-per", "model.name", "--set", "sweep.trial={from: 0, to: 2}", "--json"
    ).json
    assert [(run["parameters"]["model.name"], run["parameters"]["size"]) for run in again["runs"]] == [
        ("a", "2")
    ] * 3 + [("b", "1")] * 3
    table = box.launch("results", "tune", "--mean-over", "trial", "--columns", "model.name,test", "--digits", "0")
    assert [line.split() for line in table.stdout.splitlines()[1:]] == [
        ["a", "21", "±", "1", "3"],
        ["b", "11", "±", "1", "3"],
    ]
    assert [row["metrics"]["test"] for row in box.launch("results", first["id"], "--min", "val", "--json").json] == [
        1
    ] * 4


def test_a_resumed_job_selects_among_the_earlier_steps_too(box):
    keys = "gpus: 0\nmetrics: {epoch: 'Epoch: {number}', val: 'Val: {number}'}\nobjective: {max: val}"
    box.launch(box.job(f"{keys}\ncommand: |\n  echo Epoch: 1 Val: 9; echo Epoch: 2 Val: 10; exit 1"))
    rest = "command=[printf, 'Epoch: 2 Val: 3\\nEpoch: 3 Val: 4']"
    assert box.launch("rerun", "job", "--resume", "--set", rest, "--json").json["metrics"] == {"epoch": 1, "val": 9}


def test_a_run_selects_only_among_its_own_rows_of_a_shared_table(box):
    (box.dir / "results.csv").write_text("val\n99\n")
    job = box.job("gpus: 0\ncommand: echo 5 >>results.csv\nmetrics: results.csv\nobjective: {max: val}")
    assert box.launch(job, "--json").json["metrics"] == {"val": 5}


def test_an_output_folder_says_what_made_it(box, cpu_image):
    job = box.job(
        "image: pyg-launch-cpu\ngpus: 0\ncommand: python -c '${{ n }}'\nsweep: {n: [1]}\nmetrics: '*.json'\nretries: 1"
    )
    sweep = box.launch(job, "--json").json
    (run,) = sweep["runs"]
    facts = json.loads(Path(run["output_dir"], "run.json").read_text())
    assert {key: facts[key] for key in ("id", "parameters", "image_digest", "code_hash")} == {
        key: run[key] for key in ("id", "parameters", "image_digest", "code_hash")
    }
    assert (facts["command"], facts["packages"].keys() >= {"python", "torch", "torch_geometric"}) == (
        "python -c '1'",
        True,
    )
    assert box.launch("rerun", sweep["id"], "--resume", "--json").json["runs"][0]["metrics"] == {}


def test_a_jobs_own_run_json_stays(box):
    record = box.launch(box.job("gpus: 0\ncommand: echo mine >$LAUNCH_OUTPUT_DIR/run.json"), "--json").json
    assert Path(record["output_dir"], "run.json").read_text() == "mine\n"


def test_a_table_that_the_run_began_itself_is_read_from_its_start(box, cpu_image):
    """As Lightning's logger does, it writes its first rows and appends the later ones."""
    (box.dir / "log.py").write_text("open('m.csv', 'w').write('val\\n9\\n'); open('m.csv', 'a').write('1\\n2\\n')")
    job = box.job("image: pyg-launch-cpu\ngpus: 0\ncommand: python log.py\nmetrics: m.csv\nobjective: {max: val}")
    assert box.launch(job, "--json").json["metrics"] == {"val": 9}
