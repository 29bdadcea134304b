"""From the stored logs of a sweep to a paper's table and curves."""

import json
import os
import random
import shutil
import subprocess
import sys

import pandas
import pytest
from click.testing import CliRunner

import launcher
from launcher.cli.main import launch
from launcher.job import Objective
from launcher.results.layout import direction_of
from launcher.runs.log import LogWriter, Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.runs.submission import with_runs
from launcher.values import replace

PATTERNS = {"epoch": "Epoch: {number}", "val": "Val: {number}", "test": "Test: {number}"}
GRID = {"model": ["gcn", "gat"], "data": ["A", "B"], "lr": ["0.01", "1e-3"], "seed": [0, 1, 2]}
BEST = "a1", "--max=val", "--mean-over=seed", "--best-per=model,data"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Saves a sweep as an earlier release would have: with logs and no series. Returns all that its runs printed."""
    monkeypatch.setenv("LAUNCH_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("LAUNCH_CONFIG", "/dev/null")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)

    def store(values, grid=GRID):
        job = launcher.load({"command": "t", "sweep": grid, "metrics": PATTERNS})
        sweep = with_runs(Record("a1", "tune", job, 0, state="succeeded"), range(1, job.grid_size + 1))
        runs, rows = [], []
        for run in sweep.runs:
            own = [{"epoch": n, "val": val, "test": test} for n, (val, test) in enumerate(values(run.parameters), 1)]
            log = LogWriter(RunFolder(str(tmp_path), run.id).log)
            log.write(
                Stream.STDOUT, "".join("Epoch: {epoch} Val: {val} Test: {test}\n".format(**r) for r in own).encode()
            )
            log.close()
            runs.append(replace(run, metrics=own[-1]))
            rows += (run.parameters | each for each in own)
        History(str(tmp_path)).save([sweep, *runs])
        return pandas.DataFrame(rows)

    return store


def at_random(seed):
    chance = random.Random(seed)
    return lambda _: [(chance.random(), chance.random()) for _ in range(chance.randint(2, 9))]


def fixed(point):
    """gcn is best with 0.01 and gat with 1e-3. gcn has the better test on A, and gat on B."""
    val = 0.9 if (point["model"] == "gcn") == (point["lr"] == "0.01") else 0.5
    test = (0.8 if (point["model"] == "gcn") == (point["data"] == "A") else 0.7) + int(point["seed"]) / 100
    return [(0.1, 0.1), (val, test if val == 0.9 else 0.99), (0.2, 0.2)]


def run(*args):
    return CliRunner().invoke(launch, args, catch_exceptions=False)


@pytest.mark.parametrize("seed", range(5))
def test_selection_means_and_the_best_rows_agree_with_pandas(store, seed):
    steps = store(at_random(seed))
    at_best = steps.loc[steps.groupby(list(GRID))["val"].idxmax()]
    means = at_best.groupby(["model", "data", "lr"])[["val", "test"]].agg(["mean", "std"])
    expected = means.loc[means["val", "mean"].groupby(["model", "data"]).idxmax()]
    rows = launcher.results("a1", max="val", mean_over="seed", best_per=["model", "data"], flat=True)
    ours = pandas.DataFrame(rows).sort_values(["model", "data"])
    assert list(ours["lr"]) == [float(key[2]) for key in expected.index]
    assert ours[["val_mean", "val_std", "test_mean", "test_std"]].to_numpy() == pytest.approx(expected.to_numpy())


@pytest.mark.parametrize("seed", range(3))
def test_curves_agree_with_pandas(store, seed):
    expected = store(at_random(seed)).groupby(["model", "data", "lr", "epoch"])["val"].agg(["mean", "std", "count"])
    ours = pandas.DataFrame(launcher.curves("a1", metric="val", mean_over="seed"))
    ours = ours.sort_values(["model", "data", "lr", "step"])[["value", "std", "n"]]
    assert ours.to_numpy(dtype=float) == pytest.approx(expected.to_numpy(), nan_ok=True)


def test_one_command_gives_the_table_of_models_by_datasets(store):
    store(fixed)
    options = "--pivot=data", "--columns=test", "--percent", "--digits=1", "--label=gcn=GCN", "--label=model=Model"
    assert run("results", *BEST, *options, "--format=markdown").stdout.splitlines() == [
        "| Model | A              | B              |",
        "| ----- | -------------: | -------------: |",
        "| GCN   | **81.0 ± 1.0** | 71.0 ± 1.0     |",
        "| gat   | 71.0 ± 1.0     | **81.0 ± 1.0** |",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex") and not os.environ.get("CI"), reason="it needs pdflatex")
@pytest.mark.parametrize("form", ["latex", "booktabs"])
def test_the_latex_compiles_whatever_the_users_text(store, tmp_path, form):
    store(fixed)
    labels = r"--label=gcn=\input{x} 50% a_b & $", "--label=A=[x]#^~", "--label=gat=*λΩ≤"
    table = run("results", *BEST, "--pivot=data", *labels, f"--format={form}").stdout
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{table}\end{{document}}"
    (tmp_path / "t.tex").write_text(document)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "t.tex"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert (done.returncode, r"\textbf{" in table, r"\toprule" in table) == (0, True, form == "booktabs"), done.stdout


def test_where_keeps_the_runs_with_those_values(store):
    store(fixed)
    rows = launcher.results("a1", where=[("lr", "0.001"), ("model", "gat"), ("seed", 0), ("seed", 2)], mean_over="seed")
    assert [(row.parameters["data"], row.runs) for row in rows] == [
        ("A", ("a1-16", "a1-18")),
        ("B", ("a1-22", "a1-24")),
    ]


def test_a_new_metric_is_read_from_the_stored_logs(store):
    store(lambda _: [(0.5, 7), (0.25, 8)], {"seed": [0]})
    (last,), (best,) = (launcher.results("a1", patterns={"t": r"Test: (\d+)"}, **more) for more in ({}, {"max": "val"}))
    assert (last.metrics["t"], best.metrics["t"]) == (8, 7)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--best"], "the best needs one objective"),
        (["--max=val", "--min=val"], "there is one objective"),
        (["--max=val", "--best-per=modle"], "no run has the parameter 'modle'"),
        (["--where=lr=1"], "no run has lr=1"),
        (["--metric=x=no group"], "or {number}"),
        (["--pivot=data", "--columns=model,test"], "several rows have data=A"),
    ],
)
def test_what_cannot_be_done_is_refused(store, args, said):
    store(fixed)
    with pytest.raises(launcher.LaunchError, match=said):
        run("results", "a1", *args)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--max=val", "--best"], "this picks the best seed too"),
        (["--max=val", "--best", "--mean-over=seed"], "4 rows tie for the best val"),
        (["--max=vall"], "in 24 of 24 runs, the run reports no vall"),
        (["--metric=x=Nothing {number}"], "no line of the log matches the pattern of x"),
        (["--max=val", "--metric=x=Nothing {number}"], "no line of the log matches the pattern of x"),
        (["--label=gnc=GCN"], "no column or value is named so"),
    ],
)
def test_nothing_is_chosen_silently(store, args, said):
    store(fixed)
    assert said in run("results", "a1", *args).output


@pytest.mark.parametrize(
    ("metric", "objective", "direction"),
    [
        ("test", Objective("max", "val"), "max"),
        ("test_rmse", Objective("min", "val_rmse"), "min"),
        ("test_acc", Objective("min", "val_loss"), "max"),
        ("loss", Objective("max", "val"), "min"),
        ("test", Objective("min", "val_loss"), None),
        ("epoch", Objective("max", "val"), None),
    ],
)
def test_a_column_has_a_best_only_where_its_name_tells_which_way(metric, objective, direction):
    assert direction_of(metric, objective) == direction


def test_curves_come_as_lines_data_and_pictures(store, tmp_path):
    store(fixed)
    one = "curves", "a1", "--metric=val", "--mean-over=seed", "--where=data=A", "--where=lr=0.01"
    assert run(*one).stdout.splitlines()[1].split() == [
        "val",
        "gcn",
        "▁█▂",
        "epoch",
        "1",
        "to",
        "3",
        "0.1",
        "0.9",
        "0.2",
    ]
    assert [row["step"] for row in json.loads(run(*one, "--json").stdout)] == [1, 2, 3] * 2
    assert ",'=1+1," in "," + run(*one, "--format=csv", "--label=gcn==1+1").stdout.splitlines()[1]
    for name, start in (("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")):
        run(*one, f"--output={tmp_path / name}", r"--label=gcn=$\bad{$")
        assert (tmp_path / name).read_bytes().startswith(start)


def test_results_stays_a_function_and_a_launch_loads_no_matplotlib():
    modules = "launcher.cli.main, launcher.supervisor.main, launcher.cli.results"
    check = f"import sys, {modules}; assert callable(launcher.results) and 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_where_every_run_has_diverged_there_is_no_best(store):
    store(lambda _: [("nan", 1), ("nan", 2)])
    with pytest.raises(launcher.LaunchError, match="no run has a number for val"):
        run("results", "a1", "--max=val", "--best")


def test_a_small_mean_is_not_shown_as_zero(store):
    store(lambda point: [(point["size"], 1)], {"size": ["1", "3.2e-05"], "seed": [0, 1]})
    assert "3.200e-05" in run("results", "a1", "--mean-over=seed", "--max=val").stdout
