"""Sweeps that are more than a grid of listed values."""

import shlex
import statistics

import jsonschema
import pytest
import yaml

from launcher import LaunchError, Record, load, rerun
from launcher.job.advice import file_warnings
from launcher.job.export import as_command_line
from launcher.job.keys import json_schema
from launcher.job.load import from_command_line
from launcher.placement.estimates import Observation, estimate_memory
from launcher.runs.submission import draft_record, with_runs
from launcher.values import replace

MODELS = "model: [{script: gcn.py, opt: {lr: 0.01}}, {script: gat.py, opt: {lr: 5e-3}, heads: 8}]"


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (tmp_path / "job.yaml").write_text(text if "command:" in text else f"command: x\n{text}")
        return load(tmp_path / "job.yaml", overrides)

    return read


@pytest.fixture
def without_backend(monkeypatch, tmp_path):
    """Makes `rerun` return the record that it would submit."""
    monkeypatch.setenv("LAUNCH_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("LAUNCH_CONFIG", "/dev/null")
    monkeypatch.setattr("launcher.api.rerun.submit_to_backend", draft_record)


def column(job, name):
    return [run.parameters[name] for run in job.runs()]


def test_mappings_stay_together_and_cross_with_the_rest(read):
    job = read(f"sweep: {{{MODELS}, seed: {{from: 0, to: 1}}}}")
    assert [" ".join(run.parameters.values()) for run in job.runs()] == [
        "gcn.py 0.01  0",
        "gcn.py 0.01  1",
        "gat.py 5e-3 8 0",
        "gat.py 5e-3 8 1",
    ]
    assert (list(job.sweep), job.grid_size) == (["model.script", "model.opt.lr", "model.heads", "seed"], 4)


@pytest.mark.parametrize(
    ("text", "values"),
    [("{from: 3, to: 3}", "3"), ("{from: -1, to: 1}", "-1 0 1"), ("{from: 0, to: 10, step: 5}", "0 5 10")],
)
def test_a_range_has_both_ends(read, text, values):
    assert column(read(f"sweep: {{n: {text}}}"), "n") == values.split()


def test_draws_are_the_same_every_time_and_as_the_sweep_grows(read):
    drawn = column(read("sweep: {wd: {min: 1e-5, max: 1e-2, log: true}}\nsamples: 3"), "wd")
    grown = read("sweep: {p: {min: 0, max: 1}, wd: {min: 1e-5, max: 1e-2, log: true}, seed: [0, 1]}\nsamples: 5")
    assert drawn == ["0.0085703", "0.00034781", "0.0068335"]
    assert (column(grown, "wd")[:6:2], grown.grid_size) == (drawn, 10)


@pytest.mark.parametrize(
    ("span", "median"),
    [
        ({"min": -1, "max": 3}, 1),
        ({"min": 1e-5, "max": 1e-1, "log": True}, 1e-3),
        ({"min": 0.9999991, "max": 0.9999999}, 0.9999995),
        ({"min": 16, "max": 255, "log": True, "integer": True}, 64),
    ],
)
def test_draws_fill_their_range(span, median):
    values = [float(each) for each in load({"command": "x", "sweep": {"p": span}, "samples": 2000}).sweep["p"]]
    assert span["min"] <= min(values) < max(values) <= span["max"]
    assert statistics.mean(value < median for value in values) == pytest.approx(0.5, abs=0.04)


def test_whole_draws_reach_both_ends(read):
    assert set(column(read("sweep: {n: {min: 1, max: 3, integer: true}}\nsamples: 60"), "n")) == {"1", "2", "3"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sweep: {n: {from: 2, to: 1}}", "more than to"),
        ("sweep: {n: {from: 0.5, to: 1}}", "not a whole number"),
        ("sweep: {n: {from: 0}}", "`sweep.n.to` is required"),
        ("sweep: {n: {from: 0, to: 99999999999}}", "limit of 10,000"),
        ("sweep: {n: {from: 1, to: 101}, p: {min: 0, max: 1}}\nsamples: 100", "limit of 10,000"),
        ("sweep: {p: {min: 0, max: 1}}", "samples: 20"),
        ("sweep: {p: [1]}\nsamples: 2", "the sweep has none"),
        ("sweep: {p: {min: 0, max: 1, log: true}}\nsamples: 2", "more than 0"),
        ("sweep: {p: {min: 1, max: 1}}\nsamples: 2", "less than max"),
        ("sweep: {p: {min: nan, max: 1}}\nsamples: 2", "not a number"),
        ("sweep: {p: {min: 0.5, max: 4, integer: true}}\nsamples: 2", "whole numbers"),
        ("sweep: {m: {lr: 1}}", "not a range"),
        ("sweep: {m: [a, {lr: 1}]}", "mixes"),
        ("sweep: {m: [{}]}", "empty mapping"),
        ("sweep: {m: [{a: [1]}]}", "not a list"),
        ("sweep: {m: [{a: 1}, {a: {b: 1}}]}", "a mapping in some"),
        ("sweep: {m: [{a: 1}], m_a: [2]}", "LAUNCH_PARAM_m_a"),
        ("sweep: {job: [{id: 1}]}", "another name"),
        (f"command: x ${{{{ model.heads }}}}\nsweep: {{{MODELS}}}", "entry 1 of model has no value"),
        (f"command: x ${{{{ model }}}}\nsweep: {{{MODELS}}}", "you can use model.script"),
    ],
)
def test_a_wrong_sweep_is_refused(read, text, said):
    with pytest.raises(LaunchError) as refusal:
        read(text)
    assert refusal.value.exit_code == 65
    assert said in refusal.value.message


@pytest.mark.parametrize("option", ["failed", "resume"])
def test_a_rerun_by_numbers_refuses_a_sweep_in_another_order(read, without_backend, option):
    record = with_runs(Record("a", "a", read("sweep: {a: [1, 2], b: [x, y]}"), 0, state="failed"), [2])
    with pytest.raises(LaunchError, match="another sweep would mix up"):
        rerun(record, overrides=["sweep={b: [x, y], a: [1, 2]}"], **{option: True})


def test_a_rerun_takes_one_objective(read, without_backend):
    with pytest.raises(LaunchError, match="there is one objective"):
        rerun(Record("a", "job", read("retries: 0"), 0), max="val", min="loss")


def test_a_rerun_of_one_run_names_it_however_many_lie_between(read, without_backend):
    run = with_runs(Record("a", "a", read("sweep: {k: [3, 3]}"), 0, state="failed"), [2]).runs[0]
    again = rerun(rerun(run))
    assert (again.rerun_of, again.rerun_of_run) == ("a", "a-2")
    assert rerun(run, overrides=["sweep.k=4"]).rerun_of_run is None


def test_the_line_to_repeat_a_job_keeps_a_leading_bracket_as_text():
    job = load({"command": ["t", "a"], "notify": "[ -f x ] || true", "metrics": "[7]/m.json"})
    words = shlex.split(as_command_line(job))
    again = from_command_line(job.command, [words[at + 1] for at, word in enumerate(words) if word == "--set"])
    assert replace(again, notify=again.notify.strip()) == job


def test_one_used_key_of_a_mapping_is_enough(read):
    assert list(file_warnings(read(f"command: python ${{{{ model.script }}}}\nsweep: {{{MODELS}}}"))) == []


def test_the_schema_takes_every_form():
    text = f"command: x\nsweep: {{{MODELS}, s: {{from: 0, to: 9}}, wd: {{min: 1e-5, max: 0.1}}}}\nsamples: 2"
    jsonschema.validate(yaml.safe_load(text), json_schema())


def test_memory_is_learnt_for_each_mapping():
    small, large = ({"model.name": name, "model.hidden": hidden} for name, hidden in (("a", "16"), ("b", "512")))
    assert estimate_memory(small, [Observation(small, 1000), Observation(large, 9000)]) == 1000
