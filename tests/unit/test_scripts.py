"""Shell scripts that users bring: their first line, their line ends and their `#SBATCH` lines."""

import os
import subprocess
from pathlib import Path

import pytest

from launcher.errors import LaunchError
from launcher.job.advice import file_warnings
from launcher.job.command import arguments
from launcher.job.load import from_command_line, from_file_or_script, load
from launcher.plan.advice import device_warnings

STEPS = 'printf "[%s]" "$@"\n(exit 3)\necho went on\n'


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()


def run(job):
    argv = arguments(job.command, job.args, env=job.env)
    done = subprocess.run(argv, env=os.environ | job.env, capture_output=True, text=True)
    return done.returncode, done.stdout


@pytest.mark.parametrize("mode", [0o644, 0o755])
@pytest.mark.parametrize("first", ["#!/bin/bash -ex", "#! /bin/sh -e ", "#!/usr/bin/env -S bash -e -u"])
@pytest.mark.parametrize("name", ["go.sh", "./go.sh", "sub/go.sbatch", "./go"])
def test_a_script_runs_as_its_first_line_says(name, first, mode):
    Path(name).write_text(f"{first}\n{STEPS}")
    Path(name).chmod(mode)
    jobs = [
        from_file_or_script(name, [], ["a b"]),
        from_file_or_script(os.path.abspath(name), [], ["a b"]),
        from_command_line([name, "a b"]),
        load({"command": name}, args=["a b"]),
    ]
    assert [run(job) for job in jobs] == [(3, "[a b]")] * 4


def test_a_script_without_such_a_line_runs_in_bash():
    Path("my go.sh").write_text("[[ a ]] && echo $0")
    assert run(from_file_or_script("my go.sh", [], [])) == (0, "./my go.sh\n")


def test_a_compiled_program_runs_as_it_is_with_variables_of_any_name():
    Path("sub/printenv").symlink_to("/usr/bin/printenv")
    assert run(load({"command": ["sub/printenv", "a.b"], "env": {"a.b": "c 'd"}})) == (0, "c 'd\n")


def test_a_script_in_place_of_a_job_file_is_answered_with_forms_that_keep_its_first_line():
    Path("go.sh").touch()
    with pytest.raises(LaunchError) as refusal:
        load("go.sh")
    assert "`launch go.sh`, or put `command: ./go.sh`" in refusal.value.hint


def test_a_script_outside_the_folder_is_refused(monkeypatch):
    Path("go.sh").touch()
    monkeypatch.chdir("sub")
    with pytest.raises(LaunchError, match="outside the current folder"):
        from_file_or_script("../go.sh", [], [])


@pytest.mark.parametrize(
    ("first", "command", "warns"),
    [
        ("#!/bin/bash -ex", "bash go.sh", True),
        ("#!/usr/bin/env -S bash -o errexit", ["sh", "-x", "go.sh"], True),
        ("#!/bin/bash -ex", "bash -e go.sh", False),
        ("#!/bin/bash -ex", "./go.sh", False),
        ("#!/bin/bash -ex\nset -eu", "bash go.sh", False),
        ("#!/bin/bash", "bash go.sh", False),
    ],
)
def test_a_shell_that_ignores_the_first_lines_e_gets_a_warning(first, command, warns):
    Path("go.sh").write_text(f"{first}\n{STEPS}")
    assert any("first line" in each for each in file_warnings(load({"command": command}))) == warns


@pytest.mark.parametrize(
    "keys",
    [
        {"command": "sub/go.sh | cat"},
        {"command": ["bash", "-eo", "pipefail", "sub/go.sh"]},
        {"command": "cd sub && A=1 sh 'go.sh' | tee log"},
        {"command": "true\nsource sub/go.sh"},
        {"command": "true", "prepare": "bash /workspace/project/sub/go.sh"},
    ],
)
def test_windows_line_ends_are_named_with_a_cure_that_works(keys):
    Path("sub/go.sh").write_bytes(b"#!/bin/bash\r\necho a\r\n")
    with pytest.raises(LaunchError, match="CRLF") as refusal:
        load(keys)
    subprocess.run(refusal.value.message.partition("convert it with ")[2], shell=True, check=True)
    assert list(file_warnings(load(keys))) == []


@pytest.mark.parametrize("first", ["#!/bin/bash -e", "#!/usr/bin/env bash\nset -e", "set -e"])
@pytest.mark.parametrize("command", [["go.sh"], "./go.sh"])
def test_a_script_that_is_the_command_runs_with_windows_line_ends(command, first):
    saved = f'{first}\nif true; then\n  basename \\\n "$0"\nfi\n{STEPS}'.replace("\n", "\r\n").encode()
    Path("go.sh").write_bytes(saved)
    job = load({"command": command}, args=["a b"])
    assert (run(job), list(file_warnings(job)), Path("go.sh").read_bytes()) == ((3, "go.sh\n[a b]"), [], saved)


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        (b"cd ${BASH_SOURCE%/*}\r\n", "CRLF"),
        (b"#!/bin/sh\necho a\r\n", "CRLF"),
        ("#!/bin/sh -e\n".encode("utf-8-sig"), "byte order mark"),
        ("#!/bin/sh -e\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_script_that_would_be_misread_even_so_is_refused(saved, said):
    Path("go.sh").write_bytes(saved)
    with pytest.raises(LaunchError, match=said):
        from_command_line(["go.sh"])


def test_the_archive_in_an_installer_has_no_line_ends():
    Path("install.sh").write_bytes(b"#!/bin/sh\necho installed; exit\n\0\r\n")
    assert run(from_command_line(["install.sh"])) == (0, "installed\n")


@pytest.mark.parametrize("command", ["cp go.sh sub", "dos2unix go.sh && bash go.sh"])
def test_a_script_that_is_not_run_with_such_line_ends_may_have_them(command):
    Path("go.sh").write_bytes(b"echo a\r\n")
    assert load({"command": command}).command == command


def test_the_scripts_that_a_script_calls_are_read_too():
    Path("go.sh").write_text("./go.sh\n. sub/env.sh\n# bash old.sh\n")
    Path("old.sh").write_bytes(b"\r\n")
    Path("sub/env.sh").write_bytes(b"true\r\nexport CUDA_VISIBLE_DEVICES=3\r\n")
    job = from_command_line(["go.sh"])
    assert [each.partition(" (")[0] for each in (*file_warnings(job), *device_warnings(job, 1))] == [
        "sub/env.sh has Windows line ends",
        "sub/env.sh, line 2, sets CUDA_VISIBLE_DEVICES, which can hide the job's GPUs",
    ]


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("--gres=gpu:2", ["gpus=2"]),
        ("--gres gpu  # one", []),
        ("--gres=gpu:a100:2", ["gpus={count: 2, model: a100}"]),
        ("-G 3 -c4 -N 1 --ntasks=1", ["gpus=3", "cpus=4"]),
        ("--gpus-per-node=v100:2", ["gpus={count: 2, model: v100}"]),
        ("--mem=4000", ["ram=4000MiB"]),
        ("--mem=16gb", ["ram=16GiB"]),
        ("-t 90", ["timeout=90m"]),
        ("--time=10:30", ["timeout=10m30s"]),
        ("--time=10:30:00", ["timeout=10h30m"]),
        ("--time=2-12", ["timeout=60h"]),
        ('-J "gcn" -p long', ["name=gcn", "slurm.partition=long"]),
    ],
)
def test_the_sbatch_lines_of_a_launched_script_are_its_keys(line, keys):
    Path("go.sh").touch()
    expected = from_command_line(["go.sh"], keys)
    Path("go.sh").write_text(f"#!/bin/bash\n\n##SBATCH -G 7\n#SBATCH {line}\ntrue\n#SBATCH -G 8\n")
    job = from_command_line(["go.sh"])
    assert (job, list(file_warnings(job))) == (expected, [])


def test_options_win_over_sbatch_lines_and_the_unused_lines_are_named():
    Path("go.sh").write_text("#SBATCH --gres=gpu:2\n#SBATCH --array=0-9 --exclusive\n")
    launched, called = from_command_line(["go.sh"], ["gpus=4"]), load({"command": "bash go.sh"})
    assert launched.gpus.count == 4
    assert [next(file_warnings(job)).partition(" has no effect")[0] for job in (launched, called)] == [
        "go.sh: #SBATCH --array=0-9 --exclusive",
        "go.sh: #SBATCH --gres=gpu:2 --array=0-9 --exclusive",
    ]
