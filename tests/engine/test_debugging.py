"""`launch -i` with the real pdb, and `launch shell RUN`, both through a pty."""

import shutil
import sys
from pathlib import Path

import pexpect
import pytest

from tests.bench import BASH_IMAGE, until
from tests.bench.runs import recorded

DEBUGGED = """\
import os, time
loss = 0.25
print("token", os.environ["TOKEN"])
breakpoint()
print(f"loss {loss}")
print("wait" + "ing")
while loss:
    time.sleep(0.05)
raise ValueError("no edges")
"""


def at_terminal(box, *args, **env):
    command = ["--default-signal", sys.executable, "-m", "launcher", *args]
    return pexpect.spawn("env", command, env=box.env | env, cwd=box.dir, encoding="utf-8", timeout=90)


def ending_of(terminal):
    """The exit code, and all that was shown since the last match."""
    terminal.expect(pexpect.EOF)
    return terminal.wait(), terminal.before


@pytest.mark.usefixtures("cpu_image")
def test_pdb_works_in_a_job_that_is_ordinary_otherwise(box):
    (box.dir / "train.py").write_text(DEBUGGED)
    keys = ["secrets=[TOKEN]", "retries=2", r"metrics={loss: '(?m)^loss (\S+)$'}"]
    options = ["--image=pyg-launch-cpu", *(f"--set={key}" for key in keys)]
    terminal = at_terminal(box, "-i", *options, "--", "python", "train.py", TOKEN="a-long-secret")
    terminal.expect_exact("(Pdb) ")
    terminal.sendline("loss *= 2")
    terminal.sendline("continue")
    terminal.expect("waiting")
    terminal.sendcontrol("z")
    terminal.sendintr()
    terminal.expect(r"(?s)Program interrupted.*\(Pdb\) ")
    terminal.sendline("loss = 0")
    terminal.sendline("continue")
    code, shown = ending_of(terminal)
    assert code == 1
    assert shown.count("Traceback") == 1, shown
    [record] = recorded(box)
    assert (record.state, record.attempts, record.metrics) == ("failed", 1, {"loss": 0.5})
    assert record.failure.line == "ValueError: no edges"
    assert "token ***\n" in box.launch("logs", record.id).stdout


def test_a_job_that_loses_its_terminal_is_stopped_and_its_last_words_are_logged(box):
    script = "trap 'echo saved; exit 0' TERM; echo re''ady; while :; do sleep 0.1; done"
    terminal = at_terminal(box, "-i", f"--image={BASH_IMAGE}", "--", "bash", "-c", script)
    terminal.expect("ready")
    terminal.close()
    until(lambda: not recorded(box)[0].active)
    [record] = recorded(box)
    assert record.state == "cancelled"
    assert "saved\n" in box.launch("logs", record.id).stdout


def test_one_run_of_a_sweep_runs_again_with_the_terminal(box):
    script = 'read -r word && echo "$word-$LAUNCH_PARAM_seed"'
    box.launch(f"--image={BASH_IMAGE}", "--set=sweep.seed=[7]", "--", "bash", "-c", script)
    sweep = recorded(box)[0].root
    code, shown = ending_of(at_terminal(box, "rerun", sweep, "-i"))
    assert code == 2
    assert f"launch rerun {sweep}-1 -i" in shown
    terminal = at_terminal(box, "rerun", f"{sweep}-1", "-i")
    terminal.sendline("typed")
    code, shown = ending_of(terminal)
    assert code == 0
    assert "typed-7" in shown


@pytest.mark.parametrize(
    ("option", "cure"),
    [
        ("--detach", "drop --detach"),
        ("--dry-run", "drop -i"),
        ("--on=slurm", "--on docker"),
        ("--set=sweep.seed=[1,2]", "one value"),
    ],
)
def test_what_cannot_have_the_terminal_is_refused(box, option, cure):
    code, shown = ending_of(at_terminal(box, "-i", option, "--", "true"))
    assert code == 2
    assert cure in shown


def test_a_pipe_is_no_terminal(box):
    assert "-i needs a terminal" in box.launch("-i", "--", "true").stderr


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def in_shell(box, line, *args):
    terminal = at_terminal(box, "shell", *args)
    terminal.expect(r"project [#$] ")
    terminal.sendline(f"{line}; exit")
    return ending_of(terminal)[1]


def test_a_shell_has_what_a_past_run_had_and_changes_none_of_it(box):
    image = box.image(env={"BUILT": "first", "BOX": box.root.name})
    script = 'echo "weights-$1" >best.txt; echo "log-$1" >/workspace/output/log; echo "home-$1" >~/note; exit 3 # old'
    (box.dir / "train.sh").write_text(script)
    keys = "command: sh train.sh ${{ seed }}\nenv: {TAG: 'tag-${{ seed }}-${{ job.id }}'}\nsweep: {seed: [1, 2]}"
    sweep = box.launch(box.job(f"image: {image}\n{keys}"), "--json").json
    run = sweep["runs"][1]
    (box.dir / "train.sh").write_text("# new")
    box.docker.tag(image, f"{image}-kept")
    box.image(image, env={"BUILT": "second"})
    before = contents(box.dir) | contents(run["output_dir"])

    read = 'cat train.sh best.txt /workspace/output/log ~/note; echo "$TAG $BUILT"'
    write = "for each in train.sh best.txt /workspace/output/log ~/note new; do echo x >>$each || exit; done"
    shown = in_shell(box, f"{read}; {write}; echo writ''ten", run["id"])
    for expected in ("# old", "weights-2", "log-2", "home-2", f"tag-2-{run['id']} first", "written"):
        assert expected in shown
    assert contents(box.dir) | contents(run["output_dir"]) == before
    assert f"launch shell {sweep['id']}-1" in ending_of(at_terminal(box, "shell", sweep["id"]))[1]

    box.docker.remove_image(f"{image}-kept")
    assert "is no longer on this machine" in ending_of(at_terminal(box, "shell", run["id"]))[1]
    assert "is-second" in in_shell(box, "echo is-$BUILT", run["id"], f"--image={image}")
    shutil.rmtree(Path(sweep["output_dir"]).parent)
    assert f"the code of {run['id']} is not stored" in ending_of(at_terminal(box, "shell", run["id"]))[1]
