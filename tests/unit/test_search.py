"""A search's job file, its trials, and what Optuna is asked."""

import math

import pytest

import launcher
from launcher.api.rerun import _best_points, _continues, _redraws_winners
from launcher.job import Objective
from launcher.job.definition import Range
from launcher.job.load import with_overrides
from launcher.results.series import segments_of
from launcher.runs.events import RunsChanged
from launcher.runs.lifecycle import step
from launcher.runs.record import Phase, Record
from launcher.runs.submission import with_draw, with_runs
from launcher.scheduling import study, trials
from launcher.values import replace

MAX, MIN = Objective("max", "val"), Objective("min", "val")
KEYS = {
    "command": "train ${{ args }}",
    "sweep": {"seed": [0, 1], "model": ["gcn", "gat"], "hidden": {"values": [16, 64]}, "lr": {"min": 0.1, "max": 0.9}},
    "samples": 3,
    "objective": {"max": "val"},
    "search": "tpe",
}


def search(*overrides, **keys):
    return launcher.load({key: value for key, value in (KEYS | keys).items() if value is not None}, overrides)


def runs_of(job):
    return list(with_runs(Record("s", "s", job, 0), range(1, job.grid_size + 1)).runs)


def ended(run, lr, val, state="succeeded"):
    return replace(with_draw(run, {"hidden": "16", "lr": lr}), state=state, metrics={"val": val})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective": None}, "search: needs an objective"),
        ({"objective": None, "search": None, "prune": True}, "prune: needs an objective"),
        ({"sweep": {"lr": [1, 2]}, "samples": None}, "search: needs a parameter to draw"),
        ({"sweep": {"seed": {"min": 0, "max": 9}}}, "search: needs a parameter to draw"),
        ({"samples": None}, "say how often"),
        ({"sweep": {"model": {"values": [{"a": 1}, {"a": 2}]}}}, "mappings cannot be drawn"),
        ({"search": "bayes"}, "tpe"),
    ],
)
def test_a_search_that_cannot_work_is_refused(keys, message):
    with pytest.raises(launcher.LaunchError, match=message):
        search(**keys)


@pytest.mark.parametrize(
    ("kind", "searched"), [(None, ["lr"]), ("random", ["hidden", "lr"]), ("tpe", ["hidden", "lr"])]
)
def test_values_are_drawn_only_under_search_and_a_seed_never(kind, searched):
    assert search("sweep.seed={values: [0, 1]}", search=kind).searched == searched


def test_lists_in_place_of_all_ranges_make_it_a_plain_sweep():
    job = search("sweep.lr=[0.1]", "sweep.hidden=[16]", prune=True)
    assert (job.is_search, job.grid_size) == (False, 4)


def test_it_goes_draw_by_draw_so_more_samples_keep_the_numbers():
    job = search()
    points = [run.parameters for run in job.runs()]
    assert [each["model"] + each["seed"] for each in points[:5]] == ["gcn0", "gcn1", "gat0", "gat1", "gcn0"]
    assert [run.parameters for run in with_overrides(job, ["samples=5"]).runs()][:12] == points


def test_a_run_shows_no_draw_until_it_has_one():
    run = runs_of(search(name="lr-${{ lr }}"))[0]
    assert (run.is_drawn, run.name, run.parameters) == (False, "lr-*", {"seed": "0", "model": "gcn"})
    drawn = with_draw(run, {"hidden": "64", "lr": "0.5"})
    assert (drawn.is_drawn, drawn.name, drawn.job.parameters["lr"]) == (True, "lr-0.5", "0.5")


def test_each_study_has_its_best_by_the_mean_of_all_seeds():
    runs = runs_of(job := search())
    runs[0:4] = [ended(run, "0.1", val) for run, val in zip(runs[0:4], (1, 5, 2, 2), strict=True)]
    runs[4:6] = ended(runs[4], "0.2", 4), ended(runs[5], "0.2", 4)
    runs[6:8] = ended(runs[6], "0.2", 9), ended(runs[7], "0.2", 9, "failed")
    runs[8:10] = ended(runs[8], "0.3", 9), ended(runs[9], "0.3", "nan")
    best = trials.best_trials(job, MAX, trials.trials_of(job, runs))
    assert [(each.parameters["model"], each.parameters["lr"], each.metrics, each.runs) for each in best] == [
        ("gcn", "0.2", {"val": 4}, ("s-5", "s-6")),
        ("gat", "0.1", {"val": 2}, ("s-3", "s-4")),
    ]


def test_a_trial_that_is_run_again_keeps_its_draw():
    runs = runs_of(job := search())
    first = trials.trials_of(job, [ended(runs[0], "0.7", 1, "failed"), *runs])[0]
    assert (first.draw, first.is_active) == ({"hidden": "16", "lr": "0.7"}, True)


def finished(job, scores):
    """A search in which each trial has drawn the same."""
    runs = [
        replace(ended(run, "0.5", val), phase=Phase.FINISHED) for run, val in zip(runs_of(job), scores, strict=True)
    ]
    record = Record("s", "s", job, 0, runs=tuple(runs), best=trials.best_trials(job, MAX, trials.trials_of(job, runs)))
    return step(record, RunsChanged(runs), 0)[0]


def test_a_search_without_a_number_fails_and_says_why():
    record = finished(search(samples=1), ["nan"] * 4)
    assert (record.state, record.exit_code) == ("failed", 1)
    assert "no trial has a number for val" in record.error.message


@pytest.mark.parametrize("overrides", [[], ["samples=9"]])
def test_the_reported_best_is_what_runs_again_with_the_seed_that_it_drew(overrides):
    record = finished(search("sweep.seed={min: 0, max: 9999, integer: true}"), [1, 1, 2, 1, 1, 2])
    job, numbers, _ = _best_points(record, with_overrides(record.job, overrides), "model", None, None)
    again = [run.parameters for number, run in enumerate(job.runs(), 1) if number in numbers]
    assert sorted(again, key=lambda each: each["model"]) == [record.runs[5].parameters, record.runs[2].parameters]
    assert _redraws_winners(job, with_overrides(job, ["samples=50"]))
    assert not _redraws_winners(record.job, with_overrides(record.job, ["samples=50"]))


@pytest.mark.parametrize(
    "override",
    ["env.BATCH=8", "metrics={val: 'Test: {number}'}", "sweep.lr={min: 0.1, max: 0.9000001}", "search=random"],
)
def test_trials_with_other_settings_are_never_mixed(override):
    record = finished(search(samples=1), [1] * 4)
    assert _continues(record, with_overrides(record.job, ["samples=2", "retries=1"]), False)
    assert not _continues(record, with_overrides(record.job, ["samples=2", override]), False)
    with pytest.raises(launcher.LaunchError, match="only with the same settings"):
        _continues(record, with_overrides(record.job, [override]), True)


@pytest.mark.parametrize("objective", [MAX, MIN])
def test_the_draws_close_in_on_the_best(objective):
    outcomes, sign = [], -1 if objective is MAX else 1
    for seed in range(30):
        draw = study.next_draw({"x": Range(1e-6, 1, log=True)}, objective, outcomes, seed)
        outcomes.append(study.Outcome(draw, score=sign * abs(math.log10(float(draw["x"])) + 4)))
    assert sorted(abs(each.score) for each in outcomes[-15:])[7] < 1  # Blind draws have a median of 1.5.


def test_the_draws_leave_what_has_failed():
    outcomes = [study.Outcome({"x": str(x)}, score=1 if x < 20 else None) for x in range(0, 100, 5)]
    draws = [study.next_draw({"x": Range(0, 100)}, MAX, outcomes, seed)["x"] for seed in range(10)]
    assert max(map(float, draws)) < 30


def test_no_choice_is_drawn_twice_while_another_is_left():
    ranges = {
        "a": Range(0, 3, integer=True, values=tuple("wxyz")),
        "n": Range(1, 2, integer=True),
        "q": Range(0.4, 1.6, q=2),
    }
    outcomes = []
    for seed in range(16):
        outcomes.append(study.Outcome(study.next_draw(ranges, MAX, outcomes, seed), score=seed % 3))
    assert {"".join(each.draw.values()) for each in outcomes} == {a + n + q for a in "wxyz" for n in "12" for q in "02"}


COMPLETE = [[level * step for step in range(1, 31)] for level in (1, 2, 3, 4, 5)]


@pytest.mark.parametrize(
    ("curve", "complete", "lags"),
    [
        ([0] * 9 + [29], COMPLETE, True),
        ([0] * 9 + [30], COMPLETE, False),
        ([0] * 3, COMPLETE, False),
        ([0] * 10, COMPLETE[:4], False),
        ([math.nan] * 10, COMPLETE, True),
        ([0] * 39 + [89], COMPLETE, True),
        ([], COMPLETE, False),
    ],
    ids=["behind", "level", "warming up", "too few", "diverged", "beyond their end", "silent"],
)
def test_what_lags(curve, complete, lags):
    assert study.lags(curve, complete, MAX) == lags
    assert study.lags([-each for each in curve], [[-each for each in one] for one in complete], MIN) == lags


def test_a_curve_has_the_best_so_far_of_the_first_repetition():
    steps = [(1, "nan"), (2, 5), (3, 7), (4, "nan"), (5, 3), (1, 0), (2, 0)]
    series = segments_of([{"epoch": epoch, "val": val} for epoch, val in steps], "", "epoch")
    assert list(study.curve_of(series, MIN))[1:] == [5, 5, 5, 3]
