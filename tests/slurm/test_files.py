"""On Slurm too, each run has the code that was submitted and its own files."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("slurm")

WAITS = "gpus: 0\ncommand: until [ -e /workspace/data/go ]; do sleep 0.2; done"


def go(login):
    (login.home / "data/go").touch()


def test_a_sweep_runs_the_submitted_code_and_its_results_move_back(login):
    script = "echo $1 >best.pt; sleep 1; cat best.pt old.pt; echo $1 >>results.csv; echo >seed_$1.out; echo $TOKEN\n"
    (login.dir / "train.sh").write_text(script)
    (login.dir / "old.pt").write_text("old\n")
    first = login.detach(login.job(WAITS))
    job = login.job("gpus: 0\nsecrets: [TOKEN]\ncommand: sh train.sh ${{ n }}\nsweep: {n: [1, 2, 3]}")
    sweep = login.detach(job, "--after", first["id"], env={"TOKEN": "0123456789"})
    (login.dir / "train.sh").write_text("exit 1")
    go(login)
    done = login.launch("wait", sweep["id"], "--json").json
    assert [login.launch("logs", run["id"]).stdout for run in done["runs"]] == [f"{n}\nold\n***\n" for n in "123"]
    assert [Path(run["output_dir"], "project/best.pt").read_text() for run in done["runs"]] == ["1\n", "2\n", "3\n"]
    assert sorted((login.dir / "results.csv").read_text().split()) == ["1", "2", "3"]
    assert len(list(login.dir.glob("seed_*.out"))) == 3
    assert [each.startswith("several runs wrote best.pt") for each in done["warnings"]] == [True]
    assert {run["code_dir"] for run in done["runs"]} == {str(login.dir)}


def test_a_run_whose_env_file_has_changed_does_not_start(login):
    (login.dir / ".env").write_text("LR=1")
    first = login.detach(login.job(WAITS))
    second = login.detach(login.job("gpus: 0\nenv_file: .env\ncommand: echo $LR"), "--after", first["id"])
    (login.dir / ".env").write_text("LR=2")
    go(login)
    done = login.launch("wait", second["id"])
    assert (done.returncode, "its values have changed" in done.stderr) == (65, True)
