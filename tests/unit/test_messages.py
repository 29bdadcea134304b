"""A mistake is answered with its cause, and with what to type next."""

import os

import click
import pytest

from launcher.api.handle import Handle
from launcher.cli.errors import explain
from launcher.cli.main import launch
from launcher.errors import LaunchError
from launcher.job import Job
from launcher.runs.record import Phase, Record
from launcher.runs.requests import Request, affected
from launcher.runs.store import History
from launcher.values import replace


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setenv("LAUNCH_CONFIG", os.devnull)
    for name in ("HOST", "STATE", "DATA"):
        monkeypatch.setenv(f"LAUNCH_{name}_DIR", str(tmp_path / name))
    (tmp_path / "job.yaml").write_text("command: x\ngpus: 0\n")


def run(line):
    return launch.main(line.split(), prog_name="launch", standalone_mode=False)


def refusal(line):
    with pytest.raises((click.ClickException, LaunchError)) as raised:
        run(line)
    error = raised.value if isinstance(raised.value, LaunchError) else explain(raised.value)
    return f"{error.message}\n{error.hint}"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("job.yaml --timeout 1h", "--set timeout=VALUE"),
        ("job.yaml --shm-size=1g", "--set shm_size=VALUE"),
        ("update sage --gpus 2", "--set gpus=VALUE"),
        ("job.yaml --gpu 2", "Did you mean --gpus?"),
        ("job.yaml --memory 10G", "Did you mean --gpu-memory?"),
        ("job.yaml --mem 10G", "Did you mean `ram`?"),
        ("job.yaml -e A=1", "Did you mean `env`?"),
        ("logs sage --folow", "Did you mean --follow?"),
        ("run python train.py", "go after --"),
        ("exec sage ls", "goes after --"),
        ("status sage", "launch show ID"),
        ("history sage", "--name NAME"),
        ("clean 3d", "--older-than"),
        ("rerun sage -- --lr 1", "keeps its arguments"),
        ("submit job.yaml", "Did you mean 'run'?"),
        ("version", "Did you mean '--version'?"),
        ("job", "Did you mean job.yaml?"),
        ("bash train.sh", "launch SCRIPT.sh"),
        ("init new --gpus 2", "add one, like -- python train.py"),
        ("job.yaml --set secrets=[UNSET_A,UNSET_B]", "Export UNSET_A, UNSET_B first"),
        ("job.yaml --set command=${{lr}}", "not defined under `sweep`"),
        ("nvidia-smi", "launch -- nvidia-smi"),
    ],
)
def test_a_wrong_word_is_answered_with_what_to_type(line, said):
    assert said in refusal(line)


@pytest.mark.parametrize("line", ["job.yaml --lr 0.1", "job.yaml --epochs 5", "status --timeout 1h"])
def test_an_option_that_is_like_none_of_ours_gets_no_guess(line):
    assert "Did you mean" not in refusal(line)


@pytest.fixture
def sage(tmp_path):
    """A job of job.yaml that has ended."""
    record = Record("ab12", "sage", Job(str(tmp_path / "job.yaml"), "sage", str(tmp_path), "x"), 1.0, "succeeded")
    History(str(tmp_path / "STATE")).save([record])
    return record


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("show saeg", "Did you mean 'sage'?"),
        ("logs job.yaml", "Did you mean 'sage'?"),
        ("show gat", "`launch status` everybody's"),
        ("job.yml", "Did you mean job.yaml?"),
        ("run job", "Did you mean job.yaml?"),
        ("nowhere/train.yaml", "`launch init` writes a job file"),
        ("init job.yaml/inside", "a folder that you can write to"),
    ],
)
def test_a_job_or_a_file_that_is_not_there_gets_a_next_step(sage, line, said):
    assert said in refusal(line)


def test_absent_settings_are_traced_to_their_variable(monkeypatch):
    monkeypatch.setenv("LAUNCH_CONFIG", "absent.yaml")
    assert "LAUNCH_CONFIG names this file" in refusal("job.yaml --dry-run")


@pytest.mark.parametrize(
    ("action", "state", "phase", "said"),
    [
        ("hold", "succeeded", Phase.FINISHED, "launch rerun ab12"),
        ("hold", "running", Phase.RUNNING, "launch suspend ab12"),
        ("hold", "running", Phase.SUSPENDED, "launch resume ab12"),
        ("release", "running", Phase.SUSPENDED, "launch resume ab12"),
        ("update", "running", Phase.RUNNING, "launch cancel ab12; launch rerun ab12 --set"),
        ("suspend", "queued", Phase.QUEUED, "launch hold ab12"),
        ("resume", "queued", Phase.HELD, "launch release ab12"),
        ("resume", "queued", Phase.QUEUED, "launch status"),
    ],
)
def test_a_change_in_the_wrong_phase_names_the_command_for_that_phase(sage, action, state, phase, said):
    with pytest.raises(LaunchError) as raised:
        affected(Request(action, sage.id), replace(sage, state=state, phase=phase))
    assert said in raised.value.hint


@pytest.mark.parametrize(("phase", "said"), [(Phase.HELD, "is released"), (Phase.QUEUED, "was not held")])
def test_release_says_whether_the_job_was_held(sage, monkeypatch, capsys, phase, said):
    monkeypatch.setattr(Handle, "record", lambda _: replace(sage, state="queued", phase=phase))
    monkeypatch.setattr(Handle, "release", lambda _: replace(sage, state="queued", phase=Phase.QUEUED))
    run("release sage")
    assert said in capsys.readouterr().err


def test_doctor_names_drained_and_excluded_cards(machine, tmp_path, monkeypatch, capsys):
    (tmp_path / "config.yaml").write_text("exclude_gpus: [0, 9]")
    monkeypatch.setenv("LAUNCH_CONFIG", str(tmp_path / "config.yaml"))
    run("drain 1 --reason fan")
    run("doctor")
    said = capsys.readouterr().out
    for words in ("GPU 1 is drained: fan", "launch undrain 1", "`exclude_gpus` in the site's", "shows the cards"):
        assert words in said
    assert "dmesg" not in said


@pytest.mark.parametrize(
    ("line", "said"),
    [("cancel sage --reason why", "add --any-user"), (f"cancel sage --any-user --reason {'x' * 201}", "has 201")],
    ids=["own job", "too long"],
)
def test_a_refused_reason_names_its_one_cause(line, said):
    assert said in refusal(line)


def test_a_wait_that_times_out_says_how_to_cancel(sage, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    monkeypatch.setattr(Handle, "wait", time_out)
    assert refusal("wait sage --timeout 1s").splitlines() == [
        "sage (ab12) did not end within 1s",
        "Nothing was stopped. Wait again, or `launch cancel ab12`.",
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("history --name gat", "none of your jobs matches"),
        ("clean --older-than 3650d --json", "nothing was removed; --yes removes 1 job"),
        ("check my-image", "launch doctor my-image --probe"),
    ],
)
def test_an_answer_that_settles_nothing_says_so(sage, machine, capsys, line, said):
    run(line)
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("line", "said"), [("history", "no job on this host yet"), ("clean", "--older-than sets")])
def test_a_new_user_is_told_that_there_are_no_jobs(capsys, line, said):
    run(line)
    assert said in capsys.readouterr().err
