"""What people type who come from other tools."""

import os
import re
from pathlib import Path

import pytest

from launcher.errors import LaunchError
from launcher.job import Mount, foreign_keys
from launcher.job.advice import file_warnings
from launcher.job.keys import JOB
from launcher.job.load import load
from launcher.plan.folders import claim_mount_points, release_mount_points


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, args=()):
        Path("job.yaml").write_text(text if text.startswith("command:") else f"command: x ${{{{ job.id }}}}\n{text}")
        return load("job.yaml", args=args)

    return read


def refusal(read, text):
    with pytest.raises(LaunchError) as raised:
        read(text)
    return raised.value


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        ("volumes: [a:/b]", "`mounts`"),
        ("commands: [a]", "`command`"),
        ("resources: {gpu: 24GB}", "`gpus`"),
        ("conda: env.yml", "`pip`"),
        ("setup: pip install ogb", "`pip`"),
        ("time: 1:00:00", "`timeout`"),
        ("--cpus-per-task: 4", "`cpus`"),
        ("workingDir: /a", "`workdir`"),
        ("timeout-minutes: 5", "`timeout`"),
        ("privileged: true", "`cap_add`"),
        ("services: {}", "one container"),
        ("partition: gpu", "`slurm.partition`"),
        ("slurm: {time: 1h}", "`timeout`"),
        ("gpus: {device_ids: [0]}", "`ids`"),
        ("mounts: [{src: a}]", "`source`"),
        ("volums: []", "`mounts`"),
        ("comand: a", "`command`"),
        ("imgae: a", "`image`"),
        ("Env-File: a", "`env_file`"),
        ("retrys: 1", "`retries`"),
        ("cpu: 1", "`cpus`"),
    ],
)
def test_an_unknown_key_is_answered_by_meaning_or_by_close_spelling(read, text, ours):
    hint = refusal(read, text).hint
    assert (ours in hint, hint.startswith("The keys are")) == (True, False), hint


@pytest.mark.parametrize("key", ["mode", "reports", "entries", "results", "username", "image_size", "seed", "note"])
def test_a_key_that_is_close_to_none_gets_no_guess(read, key):
    assert refusal(read, f"{key}: 1").hint.startswith("The keys are")


def test_the_table_answers_each_key_once_and_names_only_keys_that_exist():
    listed = [key for keys in foreign_keys._KEYS_BY_ANSWER.values() for key in keys.split()]
    assert len(listed) == len(foreign_keys.ANSWER_FOR)
    meant = {name for answer in foreign_keys.ANSWER_FOR.values() for name in re.findall(r"mean `(\w+)", answer)}
    assert meant - set(JOB.schema["properties"]) == {"memory", "model", "ids", "build", "source", "target"}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("gpus: A100:2", "{model: A100, count: 2}"),
        ("gpus: device=0,1", "{ids: [0,1]}"),
        ("env: [{name: A, value: b}]", "NAME=value"),
        ("sweep:\n  s: range(0, 10)", "{from: 0, to: 9}"),
        ("mounts: ['${NOT_SET}/x:/x']", "${NOT_SET} in ${NOT_SET}/x is not set"),
    ],
)
def test_a_value_from_another_tool_is_refused_with_ours(read, text, said):
    assert said in refusal(read, text).message


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("command: [pip install ogb, python train.py]", "command: pip install ogb && python train.py"),
        ("command: [nvidia-smi, python train.py]", "command: nvidia-smi && python train.py"),
        ("command: [./a.sh 1, ./b.sh]", "command: ./a.sh 1 && ./b.sh"),
        ("prepare: [mkdir d, wget u]", "prepare: mkdir d && wget u"),
        ("command: [python, a.py, '&&', python, b.py]", "gets && as an argument"),
        ("command: [A=1, python, a.py]", "no shell reads"),
        ("command: [python, a.py --lr 1]", "is one argument"),
        ("command: /bin/bash", "`launch shell`"),
        ("command: [bash, -l]", "`launch shell`"),
        ("command: python", "`launch shell`"),
        ("command: sleep infinity", "`launch shell`"),
        ("sweep: {s: 0..9}", "{from: 0, to: 9}"),
        ("sweep: {s: range(10)}", "{from: 0, to: 9}"),
        ("sweep: {s: [1-5]}", "{from: 1, to: 5}"),
        ("sweep: {s: 1 2 3}", "[1, 2, 3]"),
        ("command: x ${{ s }}\nsweep: {s: [range(2, 5)]}", "{from: 0, to: 9}"),
        ("command: x ${{ s }}\nsweep: {s: [0, 1, ..., 9]}", "{from: 0, to: 9}"),
        ("command: x ${{ s }}\nsweep: {s: [np.logspace(-4, -1)]}", "{min: "),
    ],
)
def test_a_habit_gets_a_warning_with_the_way_to_write_it(read, text, said):
    (warning,) = file_warnings(read(text))
    assert said in warning


@pytest.mark.parametrize(
    "text",
    [
        "command: [bash, -c, python a.py && python b.py]",
        "command: [python, a.py, --title, git log]",
        "command: [/my tools/run, a]",
        "command: bash run.sh",
        "command: x ${{ s }}\nsweep: {s: [1e-3, 2023-01, ../data, 64-64]}",
        "sweep: {s: 1e-3}",
    ],
)
def test_what_only_looks_like_one_gets_none(read, text):
    assert list(file_warnings(read(text))) == []


def test_a_shell_that_gets_a_script_as_its_argument_gets_no_warning(read):
    assert list(file_warnings(read("command: bash", args=["run.sh"]))) == []


@pytest.mark.parametrize("source", ["${PWD}/x", "$PWD/x", "$(pwd)/x", "$HOME/x", "~/x", "${NOT_SET:-./x}"])
def test_a_mounts_source_may_hold_variables(read, monkeypatch, tmp_path, source):
    monkeypatch.setenv("HOME", str(tmp_path)), os.mkdir("x")
    assert read(f"mounts: ['{source}:/x:ro']").mounts == (Mount(f"{tmp_path}/x", "/x", True),)


def test_a_folder_may_be_mounted_at_its_own_path_or_have_a_dollar_in_its_name(read, tmp_path):
    os.mkdir("$HOME")
    mounts = read("mounts: ['$PWD:$PWD', {type: bind, source: $HOME, target: /x}]").mounts
    assert mounts == (Mount(str(tmp_path), str(tmp_path)), Mount(f"{tmp_path}/$HOME", "/x"))


def test_a_mount_point_in_the_project_goes_with_the_last_job_that_uses_it(read):
    job = read("mounts: [.:/workspace]")
    os.mkdir("output")
    claim_mount_points(job, "first"), claim_mount_points(job, "second")
    release_mount_points(job, "first", set())
    assert sorted(os.listdir()) == ["cache", "data", "home", "job.yaml", "output", "project"]
    release_mount_points(job, "second", set())
    assert (sorted(os.listdir()), os.listdir("output")) == (["job.yaml", "output"], [])


def test_a_mount_point_stays_while_a_container_without_marks_may_use_it(read, tmp_path):
    claim_mount_points(job := read("mounts: [.:/workspace]"), "first")
    release_mount_points(job, "first", {str(tmp_path)})
    assert os.listdir("data") == []
