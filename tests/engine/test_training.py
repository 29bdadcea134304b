"""The shipped job files, trained for real in the CPU image."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import optuna
import pytest

import launcher

JOBS = Path(__file__).parents[2] / "jobs"
CORA = Path(os.environ.get("CORA_DIR") or JOBS.parent.parent / "shared/data/cora")


@pytest.fixture
def laptop(box, cpu_image):
    """Cora where it is at hand. Without it the scripts download it, or train on a generated graph."""
    box.no_driver()
    raw = box.root / "home-0/data/Planetoid/Cora/raw"
    for file in CORA.rglob("ind.cora.*"):
        raw.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, raw)
    return box


def test_two_first_runs_at_once(laptop):
    viewers = [laptop.start(JOBS / "gcn.yaml", "--", "--epochs", "15") for _ in range(2)]
    outputs = [viewer.communicate(timeout=250) for viewer in viewers]
    assert [viewer.returncode for viewer in viewers] == [0, 0], outputs
    assert all(record["metrics"]["test_accuracy"] > 0.5 for record in laptop.launch("history", "--json").json)


def test_two_torchrun_jobs_train_side_by_side_on_the_hosts_network(laptop):
    viewers = [laptop.start(JOBS / "ddp.yaml", "--set", "network=host", "--", "--epochs", "15") for _ in range(2)]
    outputs = [viewer.communicate(timeout=250) for viewer in viewers]
    assert [viewer.returncode for viewer in viewers] == [0, 0], outputs
    assert all(record["metrics"]["test_accuracy"] > 0.5 for record in laptop.launch("history", "--json").json)


@pytest.mark.timeout(500)
def test_one_file_and_one_line_give_the_table_of_the_papers(laptop):
    small = ["--set", "sweep.seed=[0, 1]", "--", "--epochs", "25", "--allow-generated"]
    assert laptop.launch(JOBS / "cora.yaml", *small, timeout=480).returncode == 0
    line = re.search(r"launch (results .*)", (JOBS / "cora.yaml").read_text())[1]
    header, *rows = (row.split() for row in laptop.launch(*line.split()).stdout.splitlines())
    assert (header, [(row[0], row[2], row[4]) for row in rows]) == (
        ["model.name", "test", "(%)", "runs"],
        [("gcn", "±", "2"), ("gat", "±", "2")],
    )
    assert min(float(row[1]) for row in rows) > 50


@pytest.mark.timeout(500)
def test_the_hydra_sweep_gives_each_run_its_settings(laptop):
    wheels = laptop.dir / "wheels"  # A build trusts no certificate of a site's index.
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--wheel-dir", wheels, "hydra-core"], check=True)
    shutil.copytree(JOBS, laptop.dir / "jobs")
    small = ["pip=[--no-index, -f wheels, hydra-core]", "samples=2", "sweep.seed=0"]
    sweep = laptop.launch(
        "jobs/hydra-sweep.yaml", "--json", *(f"--set={each}" for each in small), "--", "epochs=15", timeout=480
    ).json
    for run in sweep["runs"]:
        assert f"lr: {run['parameters']['lr']}" in Path(run["output_dir"], ".hydra/config.yaml").read_text()
    best, other = laptop.launch("results", "hydra-sweep", "--sort", "val_accuracy", "--json").json
    assert best["metrics"]["val_accuracy"] > other["metrics"]["val_accuracy"]
    laptop.launch("clean", "--images", "--older-than=0", "--yes")


def test_the_optuna_study_trains_the_gcn(laptop):
    done = laptop.run(
        [sys.executable, JOBS / "optuna_study.py", "--trials=2", "--parallel=2", "--epochs=10"], timeout=280
    )
    rows = laptop.launch(*done.stdout.partition("all trials: launch ")[2].split(), "--json").json
    assert f"accuracy of {rows[0]['metrics']['val']}\n" in done.stdout, done.stderr
    assert {"lr", "hidden_channels"} <= rows[0]["parameters"].keys()


def test_the_optuna_study_cancels_a_trial_that_lags(box, monkeypatch):
    box.enter(monkeypatch)
    example = runpy.run_path(JOBS / "optuna_study.py")
    # With the lower rate it would never end.
    box.job('echo "Epoch: 030, Val: $2"; [ $2 = 0.1 ] && sleep 2 || sleep 600', "train.sh")
    job = example["JOB"] | {"code": box.dir, "command": "sh train.sh"}
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(lower=0.05))
    for lr in (0.1, 0.001):
        study.enqueue_trial({"lr": lr})
    study.optimize(partial(example["objective"], job=job, epochs=30), n_trials=2)
    assert [(trial.state.name, trial.value) for trial in study.trials] == [("COMPLETE", 0.1), ("PRUNED", 0.001)]
    assert ([record.state for record in launcher.records()], box.containers()) == (["cancelled", "succeeded"], [])


@pytest.mark.timeout(500)
def test_the_shipped_sweep_ends_with_its_accuracies(laptop):
    result = laptop.launch(JOBS / "sweep.yaml", "--set", "sweep.seed=0", "--", "--epochs", "15", timeout=480)
    header, *rows = (line.split() for line in result.stdout.splitlines())
    accuracies = [float(row[header.index("test_accuracy")]) for row in rows]
    assert (result.returncode, len(accuracies)) == (0, 4)
    assert max(accuracies) > 0.7
    assert len(set(accuracies)) > 2
