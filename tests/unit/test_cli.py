"""The commands that need neither an engine nor a GPU."""

import json
import os
import subprocess
import sys

import pytest

import launcher
from launcher.cli.main import launch as group
from launcher.cli.main import main


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    own = {"DOCKER_HOST": f"unix://{tmp_path}/none", "LAUNCH_CONFIG": os.devnull, "GITHUB_ACTIONS": ""}
    own |= {f"LAUNCH_{name}_DIR": str(tmp_path / name) for name in ("HOST", "STATE", "DATA")}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.yaml").write_text("command: x\ngpus: 0\n")
    (tmp_path / "bad.yaml").write_text("command: x\ngpu: 1\n")


@pytest.fixture
def launch(monkeypatch, capsys):
    """Runs a command in this process. One that may submit a job or reach for the engine needs `in_a_process`."""
    monkeypatch.setattr("launcher.cli.verbose.set_up_logging", lambda: None)  # It would outlast the test.

    def launch(*args):
        monkeypatch.setattr("sys.argv", ["launch", *args])
        return subprocess.CompletedProcess(args, main(), *capsys.readouterr())

    return launch


def in_a_process(*args, python=(), **env):
    command = [sys.executable, *python, "-m", "launcher", *args]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("args", "barred"),
    [
        (["--help"], {"yaml", "launcher.cli.options"}),
        (["validate", "good.yaml"], {"json", "launcher.api"}),
        (["good.yaml"], {"launcher.backends.machine", "launcher.runtime.interface", "launcher.api.results"}),
    ],
)
def test_start_up_imports_nothing_heavy(args, barred):
    imported = {
        line.rpartition("|")[2].strip() for line in in_a_process(*args, python=["-X", "importtime"]).stderr.splitlines()
    }
    assert "click" in imported
    assert not imported & {"docker", "requests", "pynvml", "rich", "tensorboard", "torch", *barred}


def test_every_command_takes_json():
    assert [name for name, command in group.commands.items() if "as_json" not in [p.name for p in command.params]] == []


def test_version(launch):
    assert launch("--version").stdout == f"pyg-launch {launcher.__version__}\n"


def test_the_public_names_all_exist():
    assert all(getattr(launcher, name).__module__.startswith("launcher.") for name in launcher.__all__)


def test_validate_reports_every_file(launch):
    result = launch("validate", "bad.yaml", "good.yaml", "--json")
    assert result.returncode == 65
    assert [file["ok"] for file in json.loads(result.stdout)["files"]] == [False, True]
    assert "bad.yaml:2: unknown key `gpu`\n  Did you mean `gpus`?" in result.stderr


@pytest.mark.parametrize(
    ("args", "code", "kind"),
    [
        (["bad.yaml"], 65, "job_file"),
        (["absent.yaml"], 65, "job_file"),
        (["good.yaml", "--set", "secrets=NOT_SET_ANYWHERE"], 65, "secret_unset"),
        (["good.yaml", "--set", "nodes=2"], 65, "job_file"),
        (["good.yaml"], 69, "engine_down"),
        (["status"], 69, "engine_down"),
        (["good.yaml", "stray"], 2, "usage"),
        (["good.yaml", "--wait", "5"], 2, "usage"),
        (["good.yaml", "--wait", "5s", "--no-wait"], 2, "usage"),
        (["statsu"], 2, "usage"),
        (["show", "nobody"], 2, "unknown_job"),
        (["cancel", "nobody"], 2, "unknown_job"),
        (["check", "--driver", "470.57.02"], 2, "usage"),
    ],
)
def test_errors_have_a_code_a_document_and_a_hint(launch, args, code, kind):
    result = (launch if kind == "usage" else in_a_process)(*args, "--json")
    error = json.loads(result.stdout)["error"]
    assert (result.returncode, error["kind"], sorted(error)) == (code, kind, ["hint", "kind", "message"])
    assert error["message"].splitlines()[0] in result.stderr


@pytest.mark.parametrize(("gpu", "code"), [("Tesla T4", 0), ("RTX 3090", 78)])
def test_check_judges_a_described_host(gpu, code):
    result = in_a_process("check", "--driver", "470.57.02", "--gpu", gpu, "--json")
    assert (result.returncode, json.loads(result.stdout)["gpus"][0]["ok"]) == (code, code == 0)


def test_init_writes_a_valid_project_and_overwrites_nothing(launch, tmp_path):
    assert launch("init", "new").returncode == 0
    assert launch("validate", "new/job.yaml").returncode == 0
    assert json.loads((tmp_path / "new/job.schema.json").read_text()) == json.loads(launch("schema").stdout)
    (tmp_path / "new/train.py").write_text("mine")
    assert launch("init", "new").returncode == 2
    assert (tmp_path / "new/train.py").read_text() == "mine"


def test_commands_are_completed(launch):
    assert "_LAUNCH_COMPLETE" in launch("completion", "bash").stdout
    offered = in_a_process(_LAUNCH_COMPLETE="bash_complete", COMP_WORDS="launch st", COMP_CWORD="1").stdout
    assert "plain,status" in offered.splitlines()


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["new"], "Did you mean new/job.yaml?"),
        (["new/train.py"], "command: python train.py"),
        (["good.yaml", "lr=0.1"], "go after --"),
        (["good.yaml", "--set", "sweep.lr=[1]", "--set", "lr=2"], "Did you mean `sweep.lr`?"),
        (["ps"], "Did you mean 'status'?"),
        (["cancel"], "ids or --all"),
    ],
)
def test_a_likely_slip_is_answered_with_what_to_type(launch, args, said):
    launch("init", "new")
    assert said in launch(*args).stderr


@pytest.mark.parametrize(("folder", "name"), [("sage", "sage"), ('my "a": ${{ b }}', "my-a-b"), ("null", "null")])
def test_a_starter_job_is_named_after_its_folder(launch, tmp_path, folder, name):
    launch("init", folder)
    assert launcher.load(tmp_path / folder / "job.yaml").name == name


def test_a_dry_run_prints_text_that_the_locale_lacks(tmp_path):
    (tmp_path / "city.yaml").write_text("command: echo Zürich\nslurm: {runtime: pyxis}", encoding="utf-8")
    result = in_a_process("city.yaml", "--dry-run", "--on", "slurm", LC_ALL="C", PYTHONUTF8="0")
    assert "Zürich" in result.stdout, result.stderr


def test_a_current_folder_that_is_gone_is_named_as_the_cause():
    line = ["sh", "-c", 'mkdir gone && cd gone && rmdir ../gone && exec "$0" -m launcher init', sys.executable]
    result = subprocess.run(line, capture_output=True, text=True)
    assert "the current folder has been removed" in result.stderr
