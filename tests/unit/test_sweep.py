"""Sweeps that are more than a grid of listed values."""

import shlex
import statistics
import subprocess

import jsonschema
import pytest
import yaml

from launcher import LaunchError, Record, load, rerun
from launcher.job.advice import file_warnings
from launcher.job.command import arguments, command_of, run_as_shell_line, variable_for
from launcher.job.export import as_command_line
from launcher.job.keys import json_schema
from launcher.job.load import from_command_line, with_overrides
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
        ("sweep: {c: {glob: '*.cfg'}}", "*.cfg matches nothing"),
        ("sweep: {c: {glob: ../*}}", "outside the project"),
        ("sweep: {n: {from: 0, to: 9}, n.to: 4}", "to change n, give all of it"),
        ("sweep: {m: [{a: 1}], m.a: 4}", "put it into each mapping"),
        ("sweep: {a: {values: [1]}, n: {min: 1, max: 4}}\nsamples: 2", "whole numbers"),
        ("sweep: {p: {distribution: log_uniform, min: 1e-5, max: 0.1}}\nsamples: 2", "write log_uniform_values"),
        ("sweep: {p: {distribution: normal, mu: 0}}\nsamples: 2", "not one of uniform"),
        ("command: x '${{ args }}'\nsweep: {a: 1}", "without quotes"),
        ("command: [sh, -c, 'x ${{ args }}']\nsweep: {a: 1}", "an item of its own"),
        ("command: x ${{ args }}\nsweep: {m: [{lr: 1}], lr: 2}", "both m.lr and lr"),
        ("command: x ${{ overrides }}\nsweep: {a: [b, 'c\\']}", "cannot quote"),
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


def test_a_glob_gives_its_matches_in_order_and_keeps_them(read, tmp_path):
    (tmp_path / "run/c").mkdir(parents=True)
    for name in ("c/10.yaml", "c/9.yaml", "c/a b.yaml", "c/.9.yaml", "c/x.txt"):
        (tmp_path / "run" / name).touch()
    job = read("workdir: run\nsweep: {cfg: {glob: ./**/*.yaml}}")
    (tmp_path / "run/c/11.yaml").touch()
    assert column(with_overrides(job, ["gpus=0"]), "cfg") == ["c/9.yaml", "c/10.yaml", "c/a b.yaml"]
    assert column(read("mounts: ['run/c:/in']\nsweep: {cfg: {glob: /in/*.txt}}"), "cfg") == ["/in/x.txt"]


def test_keys_with_dots_cross_like_any_others(read):
    job = read("sweep: {opt: [adam], opt.lr: [1, 2], opt.wd: [3, 4]}")
    assert (job.grid_size, with_overrides(job, ["sweep.opt.lr=[1, 2, 5]"]).grid_size) == (4, 6)


def test_an_override_replaces_a_range_with_a_list_and_back(read):
    job = read("sweep: {p: {min: 0, max: 1}}\nsamples: 3", "sweep.p=[7, 8]")
    assert (column(job, "p"), job.samples) == (["7", "8"], None)
    assert with_overrides(job, ["sweep.p={min: 0, max: 1}", "samples=5"]).grid_size == 5


@pytest.mark.parametrize(
    ("form", "values"),
    [
        ("{distribution: int_uniform, min: 1, max: 3}", {"1", "2", "3"}),
        ("{distribution: q_uniform, min: 0, max: 0.3, q: 0.1}", {"0", "0.1", "0.2", "0.3"}),
        ("{distribution: q_log_uniform_values, min: 16, max: 48, q: 16}", {"16", "32", "48"}),
        ("{distribution: q_log_uniform, min: 0, max: 1.1}", {"1", "2", "3"}),
        ("{distribution: inv_log_uniform, min: -1.1, max: 0, q: 1}", {"1", "2", "3"}),
        ("{distribution: categorical, values: [a, 1e-3]}", {"a", "1e-3"}),
    ],
)
def test_wandbs_distributions_are_drawn(read, form, values):
    text = f"command: x\nsweep: {{p: {form}, a: {{value: 'x,y'}}, b: {{values: [1]}}}}\nsamples: 99"
    job = read(text)
    jsonschema.validate(yaml.safe_load(text), json_schema())
    assert (set(column(job, "p")), job.grid_size) == (values, 99)
    assert with_overrides(job, []) == job


def job_for_wandb_file(read, text):
    with pytest.raises(LaunchError, match="this is a W&B sweep") as refusal:
        read(f"{text}\n# command:")
    return read(refusal.value.hint.partition("\n")[2]), refusal.value.hint


def test_a_wandb_grid_gets_the_job_file_that_passes_the_same_arguments(read):
    parameters = "{num-layers: {min: 2, max: 3}, bn: {values: [true]}, dims: {value: [8, a]}, id: {value: '010'}}"
    job, _ = job_for_wandb_file(read, f"program: t.py\nmethod: grid\nparameters: {parameters}")
    assert [received(run) for run in job.runs()] == [
        ["t.py", f"--num-layers={layers}", "--bn=True", "--dims=[8, 'a']", "--id=010"] for layers in (2, 3)
    ]


def test_a_wandb_search_gets_ours_and_hears_what_is_left_out(read):
    job, hint = job_for_wandb_file(
        read,
        """
        {program: t.py, method: bayes, run_cap: 7, early_terminate: {type: hyperband},
         metric: {name: val/acc, goal: maximize}, command: ['${env}', A=1, python, '${program}', '${args_no_hyphens}'],
         parameters: {opt: {parameters: {lr: {min: 0.1, max: 0.5}}}, h: {values: [1, 2]}, n: {distribution: normal}}}
        """,
    )
    assert job.command[:4] == ("env", "A=1", "python", "t.py")
    assert (job.grid_size, job.objective.direction, list(job.ranges)) == (7, "max", ["opt.lr", "h"])
    assert (job.search, job.prune) == ("tpe", True)
    assert "Left out: the parameter n" in hint


def received(run):
    """The arguments that the run's program gets."""
    command = command_of(run)
    command = (
        command.replace("python", "printf '%s\\0'") if isinstance(command, str) else ("printf", "%s\\0", *command[1:])
    )
    env = {"PATH": "/usr/bin:/bin"} | {variable_for(name): value for name, value in run.parameters.items()}
    return subprocess.check_output(arguments(command, values=run.parameters), env=env, text=True).split("\0")[:-1]


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize(
    ("words", "sweep", "expected"),
    [
        ("${{args}}", {"lr": 0.01, "batch_norm": True, "skip": False}, ["--lr", "0.01", "--batch-norm"]),
        ("${{args}}", {"a": "-1e-5", "b": "$(x) '* ${{a}}"}, ["--a=-1e-5", "--b", "$(x) '* ${{a}}"]),
        ("${{m.f}}.py ${{args}}", {"m": [{"f": "g", "k": 1}, {"f": "h", "heads": 2}]}, ["g.py", "--k", "1"]),
        ("-s=${{s}} out/${{n}} ${{args}}", {"s": 1, "n": 2}, ["-s=1", "out/2", "--n", "2"]),
        ("${{args}}", {"args": "a b"}, ["a b"]),
        ("${{overrides}}", {"opt.lr": 0.01, "batch_norm": False}, ["opt.lr=0.01", "batch_norm=false"]),
        ("${{overrides}}", {"a": "e=3.pt", "b": ["[1,2]"], "c": "it's"}, ["a='e=3.pt'", "b=[1,2]", 'c="it\'s"']),
    ],
)
def test_all_parameters_reach_the_program_as_text(as_list, words, sweep, expected):
    job = load({"command": ["python", *words.split()] if as_list else f"python {words}", "sweep": sweep})
    assert (received(next(job.runs())), list(file_warnings(job))) == (expected, [])


def test_a_parameter_that_another_step_uses_is_still_passed(read):
    job = read("command: test ${{ seed }} && python ${{ args }}\nsweep: {seed: [1]}")
    assert received(job) == ["--seed", "1"]


def test_options_are_spelt_as_the_script_declares_them(read, tmp_path):
    (tmp_path / "t.py").write_text("add_argument('--weight_decay'); add_argument('--num-layers')")
    (tmp_path / "other.py").write_text("add_argument('--num_layers'); add_argument('--a_b')")
    job = read("command: python t.py ${{ args }}\nsweep: {weight_decay: 1, num_layers: 2, a_b: 3}")
    assert run_as_shell_line(job, job.parameters) == "python t.py --weight_decay 1 --num-layers 2 --a_b 3"


def test_one_used_key_of_a_mapping_is_enough(read):
    assert list(file_warnings(read(f"command: python ${{{{ model.script }}}}\nsweep: {{{MODELS}}}"))) == []


def test_the_schema_takes_every_form():
    text = f"command: x\nsweep: {{{MODELS}, s: {{from: 0, to: 9}}, wd: {{min: 1e-5, max: 0.1}}}}\nsamples: 2"
    jsonschema.validate(yaml.safe_load(text), json_schema())


def test_memory_is_learnt_for_each_mapping():
    small, large = ({"model.name": name, "model.hidden": hidden} for name, hidden in (("a", "16"), ("b", "512")))
    assert estimate_memory(small, [Observation(small, 1000), Observation(large, 9000)]) == 1000
