"""`launch results` and the filters of `launch history`, on records that are put into a history."""

import csv
import io
import json
import time
from itertools import count

import pytest
from click.testing import CliRunner

import launcher
from launcher import Mean, Record
from launcher.api.results import results_table
from launcher.cli.main import launch
from launcher.job import Build, Mount
from launcher.results import points
from launcher.results.run_settings import settings_of
from launcher.runs.record import Measurement
from launcher.runs.store import History
from launcher.runs.submission import with_runs
from launcher.values import replace

GRID = {"command": "t --lr ${{ lr }} --seed ${{ seed }}", "sweep": {"lr": ["0.1", "0.2"], "seed": [0, 1, 2]}}
NASTY = ["=1+1", "@SUM(A1)", "-2+3", "a;=1", "-0.5", "a|b\n*c*", r"\input{x} 50% a_b & $", "[x]--<b>"]


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Saves a job whose runs have these accuracies. A text stands for a state, and None for no such run."""
    monkeypatch.setenv("LAUNCH_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("LAUNCH_CONFIG", "/dev/null")
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    numbers = count(1)

    def outcome(run, result):
        if isinstance(result, str):
            return replace(run, state=result, metrics={"acc": 0.01})
        return replace(run, metrics=result if isinstance(result, dict) else {"acc": result})

    def store(keys, *results, args=(), **fields):
        job, number = keys if isinstance(keys, launcher.Job) else launcher.load(keys, args=args), next(numbers)
        fields = {"submitted_at": time.time(), "state": "succeeded", "parameters": job.parameters} | fields
        record = Record(f"a{number}", job.name, job, **fields)
        if len(results) == 1:
            record = outcome(record, results[0])
        else:
            record = with_runs(record, [n for n, result in enumerate(results, 1) if result is not None])
            record = replace(record, runs=tuple(outcome(run, results[run.number - 1]) for run in record.runs))
        History(str(tmp_path)).save(record.self_and_runs)
        return record.id

    return store


def printed(*args):
    result = CliRunner().invoke(launch, args, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def notes(*ids, mean_over=()):
    return results_table(ids, mean_over).notes


def runs(*ids, **options):
    return [" ".join(row.runs) for row in launcher.results(*ids, **options)]


def test_a_mean_counts_what_it_leaves_out(store, capsys):
    sweep = store(GRID, 0.7, 0.8, 0.9, 0.5, "failed", None)
    assert json.loads(printed("results", sweep, "--mean-over", "seed", "--json")) == [
        {
            "parameters": {"lr": "0.1"},
            "metrics": {"acc": {"mean": pytest.approx(0.8), "std": pytest.approx(0.1), "n": 3}},
            "runs": ["a1-1", "a1-2", "a1-3"],
            "states": {"succeeded": 3},
        },
        {
            "parameters": {"lr": "0.2"},
            "metrics": {"acc": {"mean": 0.5, "std": None, "n": 1}},
            "runs": ["a1-4", "a1-5"],
            "states": {"succeeded": 1, "failed": 1, "missing": 1},
        },
    ]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("table", "lr   acc (%)      runs\n0.1  80.0 ± 10.0  3\n0.2  50.0 (n=1)   2 of 3 (1 failed)\n"),
        (
            "csv",
            "lr,acc (%)_mean,acc (%)_std,acc (%)_n,succeeded,failed,runs\n"
            "0.1,80.0,10.0,3,3,0,a1-1 a1-2 a1-3\n0.2,50.0,,1,2,1,a1-4 a1-5 a1-6\n",
        ),
        (
            "markdown",
            "| lr  | acc (%)     | runs              |\n| --- | ----------: | ----------------- |\n"
            "| 0.1 | 80.0 ± 10.0 | 3                 |\n| 0.2 | 50.0 (n=1)  | 2 of 3 (1 failed) |\n",
        ),
        (
            "latex",
            "\\begin{tabular}{lrl}\n\\hline\nlr  & acc (\\%)        & runs              \\\\\n\\hline\n"
            "0.1 & 80.0 $\\pm$ 10.0 & 3                 \\\\\n0.2 & 50.0 (n=1)      & 2 of 3 (1 failed) \\\\\n"
            "\\hline\n\\end{tabular}\n",
        ),
    ],
)
def test_each_format_shows_failed_runs_and_those_without_a_number(store, form, text):
    sweep = store(GRID, 0.7, 0.8, 0.9, 0.5, "failed", {"acc": "nan"})
    assert printed("results", sweep, "--mean-over=seed", "--percent", "--digits=1", "--format", form) == text


def test_users_text_stays_text(store):
    sweep = store({"command": "t ${{ p }}", "sweep": {"p": NASTY}}, *[{"=x": "+1+1"}] * len(NASTY))
    header, *rows = csv.reader(io.StringIO(printed("results", sweep, "--format", "csv")))
    assert [row[0] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-2+3", "a;'=1", *NASTY[4:]]
    assert (header[1], rows[0][1]) == ("'=x", "'+1+1")
    markdown, latex = (printed("results", sweep, "--format", form) for form in ("markdown", "latex"))
    assert [
        text for text in (r"a\|b \*c\*", r"\\input{x} 50% a_b \& \$", r"\[x\]--\<b\>") if text not in markdown
    ] == []
    escaped = (r"\textbackslash{}input\{x\} 50\% a\_b \& \$", r"{[}x{]}-{}-\textless{}b\textgreater{}")
    assert [text for text in escaped if text not in latex] == []


def test_reruns_fill_in_their_sweep_whichever_is_named(store):
    sweep = store(GRID, 0.1, "failed", "lost", 0.4, 0.5, 0.6)
    again = store(GRID | {"gpus": 2, "name": "other"}, None, 0.2, "failed", None, None, None, rerun_of=sweep)
    single = store(list(launcher.load(GRID).runs())[2], 0.3, rerun_of=sweep)
    store(next(launcher.load(GRID).runs()), "cancelled", rerun_of=sweep)
    for ids in ([sweep], [again], [single], [sweep, again, f"{sweep}-1"]):
        first, second = launcher.results(*ids, mean_over="seed")
        assert (first.runs, first.metrics["acc"].n, second.metrics["acc"].mean) == (("a1-1", "a2-2", "a3"), 3, 0.5)
    assert [row.runs for row in launcher.results(f"{sweep}-2")] == [("a2-2",)]
    assert launcher.results(sweep, mean_over="seed", reruns=False)[0].states == {"succeeded": 1, "failed": 1, "lost": 1}


def test_a_rerun_with_other_settings_replaces_nothing(store):
    first = store({"command": "t", "env": {"LR": 1}}, 0.1)
    other = store({"command": "t", "env": {"LR": 2}}, 0.2, rerun_of=first)
    assert [row.metrics for row in launcher.results(first)] == [{"acc": 0.1}]
    assert [row.parameters for row in launcher.results(first, other)] == [{"LR": "1"}, {"LR": "2"}]


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("image", {"image": "other"}),
        ("pip", {"pip": ("ogb",)}),
        ("code", {"code": "/other"}),
        ("workdir", {"workdir": "/other"}),
        ("mounts", {"mounts": (Mount("/b", "/d"),)}),
        ("inputs", {"inputs": (Mount("/b", "/d"),)}),
        ("build_args", {"build": Build("/", "/Dockerfile", {"A": "2"})}),
    ],
)
def test_a_rerun_with_another_image_or_other_data_has_its_own_row(store, column, change):
    job = launcher.load({"command": "t --seed ${{ seed }}", "sweep": {"seed": [0, 1]}})
    job = replace(job, build=Build("/", "/Dockerfile") if column == "build_args" else None)
    first = store(job, 0.1, 0.2)
    other = store(replace(next(job.runs()), **change), 0.9, rerun_of=first)
    assert runs(first, mean_over="seed") == ["a1-1 a1-2"]
    assert notes(first) == ["the rerun a2 has other settings, so it is left out; name it too to see it"]
    assert list(launcher.results(first, other, mean_over="seed")[1].parameters) == [column]


def test_a_rerun_is_shown_under_its_own_name(store):
    first, other = (store({"command": "t", "name": name}, 0.1) for name in ("first", "other"))
    again = store({"command": "t", "name": "again"}, 0.2, rerun_of=first)
    for named, name in ((first, "first"), (again, "again")):
        assert [row.parameters["name"] for row in launcher.results(named, other)] == [name, "other"]


@pytest.mark.parametrize(("option", "column"), [("--edge-dropout", "edge-dropout"), ("--p", "--p")])
def test_an_added_option_that_passes_a_parameter_on_makes_another_experiment(store, option, column):
    keys = {"command": "t --dropout ${{ p }} --seed ${{ seed }}", "sweep": {"p": [0.5], "seed": [0, 1]}}
    first = store(keys, 0.1, 0.2)
    other = store(keys | {"command": f"{keys['command']} {option} ${{{{ p }}}}"}, 0.3, 0.4, rerun_of=first)
    assert runs(first) == ["a1-1", "a1-2"]
    rows = launcher.results(first, other, mean_over="seed")
    assert [row.parameters for row in rows] == [{"p": "0.5"}, {"p": "0.5", column: "${{p}}"}]


def test_a_job_with_the_arguments_of_a_sweeps_point_joins_its_mean(store):
    sweep, single = store(GRID, *[0.5] * 6), store({"command": "t --lr 0.1 --seed 3"}, 0.5)
    assert runs(sweep, single, mean_over="seed") == ["a1-1 a1-2 a1-3 a2", "a1-4 a1-5 a1-6"]


def test_equal_points_keep_their_own_runs_and_reruns(store):
    job = launcher.load({"command": "t", "sweep": {"k": [3, 3]}})
    sweep = store(job, 0.1, "failed")
    assert runs("a1-2", reruns=False) == ["a1-2"]
    assert runs("a1-1", "a1-2") == ["a1-1", "a1-2"]
    store(next(job.runs()), 0.9, rerun_of=sweep, rerun_of_run="a1-2")
    assert runs(sweep) == ["a1-1", "a2"]
    assert notes("a1-1") == []


def test_points_that_a_rerun_did_not_ask_for_are_not_missing(store):
    sweep = store(GRID, 0.1, "failed", "failed", 0.4, 0.5, 0.6)
    plain = store(GRID, None, 0.2, "failed", None, None, None, rerun_of=sweep)
    changed = store(GRID | {"env": {"BS": 32}}, None, 0.2, "failed", None, None, None, rerun_of=sweep)
    assert runs(plain, reruns=False) == ["a2-2", "a2-3"]
    assert runs(changed) == ["a3-2", "a3-3"]
    last = store(GRID | {"env": {"BS": 32}}, None, None, 0.3, None, None, None, rerun_of=sweep)
    assert runs(last) == ["a3-2", "a4-3"]
    assert f"to repeat   launch rerun {changed}\n" in printed("show", changed)
    assert "to repeat   cd " in printed("show", sweep)


def test_a_rerun_without_metrics_leaves_the_result(store):
    first = store({"command": "t"}, 0.8)
    assert runs(store({"command": "t"}, {}, rerun_of=first)) == [first]


def test_each_run_is_looked_at_once_however_many_reruns_are_named(store, monkeypatch):
    sweep, looked_at = store(GRID, *[0.5] * 6), []
    reruns = [store(job, 0.6, rerun_of=sweep) for job in launcher.load(GRID).runs()]
    experiment_of = points.experiment_of
    monkeypatch.setattr(points, "experiment_of", lambda job: looked_at.append(job) or experiment_of(job))
    assert runs(sweep, *reruns) == reruns
    assert len(looked_at) == 12


@pytest.mark.parametrize(
    ("command", "labels"),
    [
        ("t --seed {seed} {size}", [{"after seed": "1"}, {"after seed": "2"}]),
        ("t --seed {seed} --out layers{size}/seed{seed}", [{"out": "layers1/seed*"}, {"out": "layers2/seed*"}]),
        ("t --seed {seed} -n {size} --out {seed}/layers2/{seed}", [{"n": "1"}, {"n": "2"}]),
        ("a --seed {seed} && b --seed {seed} -n {size}", [{"n": "1"}, {"n": "2"}]),
    ],
)
def test_a_mean_tells_the_seed_from_other_numbers(store, command, labels):
    ids = [store({"command": command.format(seed=seed, size=size)}, 0.5) for size in (1, 2) for seed in (1, 2, 3)]
    assert [row.parameters for row in launcher.results(*ids, mean_over="seed")] == labels


def test_a_mean_over_text_finds_it_in_paths(store):
    ids = [store({"command": f"t --model {name} --out gcn2_study/{name}"}, 0.5) for name in ("gcn2", "gat")]
    assert runs(*ids, mean_over="model") == ["a1 a2"]


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ({"git_commit": "a"}, {"git_commit": "b"}, ["several commits"]),
        ({"git_dirty": False}, {"git_dirty": True}, ["uncommitted changes"]),
        ({"code_hash": "a"}, {"code_hash": "b"}, ["add --mean-over code"]),
        ({"code_hash": "a-edited"}, {"code_hash": "a-edited"}, ["edited while they ran"]),
        ({"code_hash": "a", "git_commit": "a"}, {"code_hash": "a", "git_commit": "b"}, []),
        ({"git_dirty": False}, {"git_dirty": False}, []),
    ],
)
def test_a_mean_over_code_that_may_differ_gets_a_note(store, first, second, said):
    ids = [store({"command": f"t --seed {seed}"}, 0.5, **fields) for seed, fields in enumerate((first, second))]
    found = notes(*ids, mean_over=["seed"])
    assert all(text in note for text, note in zip(said, found, strict=True)), found


def test_one_sweep_with_uncommitted_changes_gets_no_note(store):
    assert notes(store(GRID, *[0.5] * 6, git_dirty=True), mean_over=["seed"]) == []


def test_percent_goes_by_each_runs_value(store):
    sweep = store(GRID, *({"acc": 0.5, "loss": loss} for loss in (0.3, 0.3, 1.4) * 2))
    (row, _) = json.loads(printed("results", sweep, "--mean-over=seed", "--percent", "--json"))
    assert list(row["metrics"]) == ["acc (%)", "loss"]


def test_a_metric_that_is_nan_in_every_run_stays_in_a_mean(store):
    sweep = store(GRID, *[{"acc": 0.5, "loss": "nan", "device": "cpu"}] * 6)
    assert launcher.results(sweep, mean_over="seed")[0].metrics == {"acc": Mean(0.5, 0, 3), "loss": Mean(None, None, 0)}
    assert "0.1  nan (n=0)  3" in printed("results", sweep, "--mean-over=seed", "--columns=loss", "--sort=loss")
    with pytest.raises(launcher.LaunchError, match="no run has the numeric column 'gpu'"):
        printed("results", sweep, "--mean-over=seed", "--columns=gpu")


def test_text_is_sorted_after_numbers(store):
    sweep = store({"command": "t", "sweep": {"p": ["gat", 9, "sage", "GCN", 10]}}, *[0.5] * 5)
    orders = [[row.parameters["p"] for row in launcher.results(sweep, sort="p", ascending=up)] for up in (False, True)]
    assert orders == [["10", "9", "sage", "GCN", "gat"], ["9", "10", "gat", "GCN", "sage"]]


def test_separate_jobs_and_sweeps_are_joined_by_their_arguments(store):
    ids = [
        store(
            {"command": "t", "name": f"seed{seed}"}, lr + seed, args=["--lr", str(lr), f"--seed={seed}", f"out/{seed}"]
        )
        for lr in (10, 20)
        for seed in (0, 2)
    ]
    assert [(row.parameters, row.metrics["acc"].mean) for row in launcher.results(*ids, mean_over="seed")] == [
        ({"lr": "10"}, 11),
        ({"lr": "20"}, 21),
    ]
    sweeps = [store(GRID, *[0.5] * 6, args=args) for args in ([], ["--gdc"])]
    rows = launcher.results(*sweeps, mean_over=["seed", "lr"])
    assert [(row.parameters, row.metrics) for row in rows] == [
        (each, {"acc": Mean(0.5, 0, 6)}) for each in ({}, {"gdc": "true"})
    ]


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        (
            "python -u a.py -b 8 --sizes 10 -25 --flag",
            {"command": "python -u a.py", "b": "8", "sizes": "10 -25", "flag": "true"},
        ),
        ("python -m pkg.main +opt.lr=1 'a b'", {"command": "python -m pkg.main a b", "opt.lr": "1"}),
        (
            "python main.py --cfg a.yaml optim.base_lr 0.1",
            {"command": "python main.py", "cfg": "a.yaml", "optim.base_lr": "0.1"},
        ),
        ("a --n 1 && b --n 2", {"command": "a && b", "n": "1 2"}),
    ],
)
def test_arguments_are_named_after_their_options(command, settings):
    assert settings_of(launcher.load({"command": command})) == settings


def test_the_best_comes_first_and_runs_without_a_number_last(store):
    sweep = store(GRID, 0.2, "failed", 0.9, {"acc": "nan"}, 0.5, 0.1)
    numbers = [
        [int(row.runs[0][-1]) for row in launcher.results(sweep, sort="acc", ascending=up)] for up in (False, True)
    ]
    assert numbers == [[3, 5, 1, 6, 2, 4], [6, 1, 5, 3, 2, 4]]
    assert launcher.results(sweep)[1].metrics == {}


def test_columns_choose_and_a_metric_that_echoes_a_parameter_is_left_out(store):
    sweep = store(GRID, *({"lr": lr, "a": 1, "b": 2} for lr in (0.1, 0.2) for _ in range(3)))
    assert printed("results", sweep).split("\n")[0].split() == ["run", "lr", "seed", "a", "b", "state"]
    assert printed("results", sweep, "--columns", "seed,b").split("\n")[0].split() == ["run", "seed", "b", "state"]


@pytest.mark.parametrize("option", ["--sort", "--mean-over", "--columns"])
def test_an_unknown_name_is_refused_with_the_known_ones(store, option):
    with pytest.raises(launcher.LaunchError, match="no run has") as refusal:
        printed("results", store(GRID, *[0.5] * 6), option, "x")
    assert (refusal.value.exit_code, "s are: " in refusal.value.hint) == (2, True)


def test_history_filters_before_it_limits(store):
    old = store({"command": "t", "name": "gcn-a"}, "failed", submitted_at=time.time() - 3 * 86400)
    new = store({"command": ["python", "gcn.py"], "name": "gcn-b"}, 0.8125, args=["--lr", "1"])
    for _ in range(20):
        store({"command": "t", "name": "gat"}, 0.5)
    assert printed("history", "-q", "--name", "gcn*").split() == [new, old]
    assert printed("history", "-q", "--name", "gcn*", "--since", "2d").split() == [new]
    assert printed("history", "-q", "--state", "lost,failed", "--since", "2020-01-01").split() == [old]
    assert printed("history", "--name", "gcn-b").endswith("python gcn.py --lr 1  acc=0.8125\n")
    assert [record.id for record in launcher.records(1, state="failed")] == [old]


def means(*ids, over="seed"):
    return [(row.parameters, row.metrics["acc"].mean) for row in launcher.results(*ids, mean_over=over)]


def seeds(*numbers):
    return {"name": "tune", "command": "t ${{ seed }}", "sweep": {"seed": list(numbers)}}


def test_other_code_is_another_row_until_the_mean_is_over_it(store):
    ids = store(seeds(0, 1), 0.25, 0.75, code_hash="old"), store(seeds(2, 3), 1, 1, code_hash="new")
    assert means(*ids) == [({"code": "old"}, 0.5), ({"code": "new"}, 1)]
    assert means(*ids, over=["seed", "code"]) == [({}, 0.75)]


def test_two_datasets_are_never_averaged_and_a_time_keeps_nothing_apart(store):
    reports = [{"acc": n, "dataset": name, "at": f"12:0{n}"} for n, name in enumerate(["Cora", "Cora", "generated"])]
    sweep = store(seeds(0, 1, 2, 3), *reports, "failed")
    assert means(sweep) == [({"dataset": "Cora"}, 0.5), ({"dataset": "generated"}, 2)]
    assert runs(sweep, mean_over="seed") == ["a1-1 a1-2 a1-4", "a1-3"]
    assert means(sweep, over=["seed", "dataset"]) == [({}, 1)]


def test_a_table_of_means_names_its_one_dataset(store):
    sweep = store(GRID, *[{"acc": 1, "dataset": "generated"}] * 6)
    assert printed("results", sweep, "--mean-over", "seed").split()[:2] == ["dataset", "lr"]


def test_numbers_that_were_stored_as_text_have_a_mean(store):
    assert means(store(seeds(0, 1), {"acc": "70.5"}, {"acc": "71.5%"})) == [({}, 71)]


def test_a_rerun_changes_nothing_that_has_succeeded_and_a_fix_shows_as_a_second_row(store):
    first = store(seeds(0, 1), 0.25, "failed", code_hash="old")
    again = store(seeds(0, 1), 1, 0.75, code_hash="new", rerun_of=first)
    store(seeds(0, 1), 0, 0, code_hash="newer", rerun_of=first)
    assert means(first) == [({"code": "old"}, 0.25), ({"code": "new"}, 0.75)]
    assert means(again) == [({}, 0.875)]


def test_each_file_of_metrics_is_a_row(store):
    job = store(
        {"command": "t"},
        2,
        measurements=(Measurement({"acc": 1}, file="0/m.json"), Measurement({"acc": 2}, file="1/m.json")),
    )
    rows = [(row.parameters, row.metrics) for row in launcher.results(job)]
    assert rows == [({"file": "0/m.json"}, {"acc": 1}), ({"file": "1/m.json"}, {"acc": 2})]
    assert means(job, over="file") == [({}, 1.5)]


def test_a_name_of_several_jobs_says_how_to_take_them_all(store):
    store(seeds(0, 1), 1, 1), store(seeds(2, 3), 1, 1)
    assert notes("tune") == [
        "this is a2, one of 2 jobs named tune; for all of them: launch results $(launch history -q --name tune)"
    ]
    assert notes("a2") == []
