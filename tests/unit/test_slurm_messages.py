"""What Slurm, pyxis and Apptainer print, put together from the format strings in each release's source."""

import sys
from types import SimpleNamespace

import pytest

from launcher.backends.slurm import step_output
from launcher.backends.slurm.attempts import refuse_if_not_started
from launcher.backends.slurm.steps import StepResult, StepRunner
from launcher.diagnosis import Evidence, diagnose
from launcher.errors import LaunchError

# Slurm: src/common/log.c, and src/slurmd/slurmstepd/mgr.c for the node's name
STEPD = {
    "22.05 to 24.11": "slurmstepd: error: ",
    "built with multiple slurmd": "slurmstepd-gpu-01: error: ",
    "from 25.05": "[2025-06-02T09:14:07.512] error: ",
    "from 25.05, LogTimeFormat=rfc5424_ms": "[2025-06-02T09:14:07.512+02:00] error: ",
    "from 25.05, LogTimeFormat=short": "[Jun 02 09:14:07] error: ",
}
each_release = pytest.mark.parametrize("stepd", STEPD.values(), ids=STEPD)


# Slurm 22.05 to 26.05: _task_finish in launch.c
@pytest.mark.parametrize(
    ("stderr", "code"),
    [
        ("srun: error: n1: task 2: Exited with exit code 7\nsrun: error: n2: tasks 0-1,3: Terminated\n", 7),
        ("srun: error: n1: task 0: Aborted\n", 134),
        ("srun: error: n1: task 0: Aborted (core dumped)\nsrun: error: n2: task 1: Terminated\n", 134),
        ("srun: error: n[1-2]: tasks 0-3: Segmentation fault (core dumped)\n", 139),
        ("srun: error: n1: task 0: Out Of Memory\n", 137),
        (" 50%|#####     | 5/10srun: error: n1: task 0: Bus error (core dumped)\n", 135),
        # 24.11's log.c, with LogTimeFormat=format_stderr and with thread_id
        ("[2025-06-02T09:14:07.512] error: n1: task 0: Exited with exit code 3\n", 3),
        ("Jun  2 09:14:07.512345  4242 srun         0x7f3a2c1ff640: error: n1: task 0: Exited with exit code 3\n", 3),
        ("srun: error: n1: task 0: Exited with exit code 13", None),
        ("worker: task 0: Killed\n", None),
    ],
)
def test_the_first_failure_gives_the_exit_code(stderr, code):
    assert step_output.first_failure(stderr) == code


def test_a_line_of_srun_that_arrives_in_two_pieces_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setenv("PATH", str(tmp_path))
    batch_job = SimpleNamespace(spool=SimpleNamespace(stop_requests=lambda _: []))
    steps = StepRunner(batch_job, SimpleNamespace(id="a", job=SimpleNamespace(stop_grace=1)))
    srun = (
        "import os, sys\nos.write(2, b'srun: error: n1: task 0: Exited with exit code 1')\n"
        "while not os.path.exists(sys.argv[1]): pass\nos.write(2, b'2\\n'); sys.exit(143)"
    )
    was_read = tmp_path / "was read"
    assert steps.run([sys.executable, "-c", srun, str(was_read)], lambda *_: was_read.touch()).code == 12


# Slurm: src/plugins/task/cgroup/task_cgroup_memory.c
@each_release
@pytest.mark.parametrize(
    "said",
    [
        "Detected 1 oom-kill event(s) in StepId=12.1. Some of your processes may have been killed by the cgroup "
        "out-of-memory handler.",
        "Detected 2 oom_kill events in StepId=12.1. Some of the step tasks have been OOM Killed.",
    ],
    ids=["22.05", "from 23.02"],
)
def test_a_kill_for_lack_of_ram_is_recognised(stepd, said):
    assert step_output.ran_out_of_memory(f"Epoch 3\n{stepd}{said}\n")


@pytest.mark.parametrize(
    ("output", "expected"),
    [("srun: error: n1: tasks 0-1: Out Of Memory\n", True), ("RuntimeError: CUDA: Out Of Memory\n", False)],
)
def test_only_srun_is_believed_about_a_lack_of_ram(output, expected):
    assert step_output.ran_out_of_memory(output) is expected


# Slurm: src/common/spank.c and src/slurmd/slurmstepd/task.c
SPANK = ["spank: required plugin spank_pyxis.so: task_init() failed with rc=-1", "Failed to invoke spank plugin stack"]
# pyxis: pyxis_slurmstepd.c, around the log of enroot's conf/hooks/98-nvidia.sh
ENROOT = [
    "pyxis: container start failed with error code: 1",
    "pyxis: printing enroot log file:",
    "pyxis:     [ERROR] Command not found: nvidia-container-cli, see https://github.com/NVIDIA/libnvidia-container",
]
PYXIS = {
    "0.15 to 0.23": ([*ENROOT, "pyxis: couldn't start container"], "Command not found: nvidia-container-cli"),
    "0.24": (ENROOT, "Command not found: nvidia-container-cli"),
    "0.24, a mount": (
        [
            "pyxis: --container-mounts: source path does not exist: /scratch/a",
            "pyxis: couldn't create enroot start configuration script",
        ],
        "does not exist: /scratch/a",
    ),
    "0.24, a further task": (["pyxis: container was not started successfully by another task"], "by another task"),
    "any, the workdir": (["pyxis: couldn't chdir to /nowhere: No such file or directory"], "chdir to /nowhere"),
}


@each_release
@pytest.mark.parametrize(("lines", "reason"), PYXIS.values(), ids=PYXIS)
def test_a_container_that_pyxis_did_not_start_is_the_clusters_failure_with_its_reason_once(stepd, lines, reason):
    output = "".join(f"{stepd}{line}\n" for line in [*lines, *SPANK] * 2)
    with pytest.raises(LaunchError) as refusal:
        refuse_if_not_started(StepResult(1, f"{output}srun: error: n1: tasks 0-1: Exited with exit code 1\n"), None)
    assert refusal.value.exit_code == 69
    assert refusal.value.message.count(reason) == 1, refusal.value.message


@pytest.mark.parametrize(
    ("prefix", "said", "code"),
    [
        # Apptainer: pkg/sylog/sylog.go, cmd/starter/c/starter.c, and 1.0's cmd/internal/cli/apptainer.go
        ("", "FATAL:   container creation failed: mount hook function failure", 255),
        ("", "ERROR  : Could not write info to setgroups: Permission denied", 1),
        ("", "ERROR  : Failed to create user namespace: user namespace disabled", 1),
        ("", 'Error for command "run": unknown flag: --no-eval', 1),
        # Slurm: src/srun/launch.c, src/api/step_launch.c, src/slurmd/slurmstepd/task.c, and getopt
        ("srun: error: ", "Unable to create step for job 12: Invalid generic resource (gres) specification", 1),
        ("srun: error: ", "task 0 launch failed: Slurmd could not execve job", 1),
        ("srun: error: ", "Task launch for StepId=12.1 failed on node n2: Communication connection failure", 1),
        (STEPD["from 25.05"], "execve(): /opt/venv/bin/python: No such file or directory", 2),
        ("", "srun: unrecognized option '--container-env=TOKEN'", 255),
    ],
)
def test_other_failures_to_start_are_quoted(prefix, said, code):
    assert step_output.why_not_started(f"a prolog's line\n{prefix}{said}\n", code) == said


@pytest.mark.parametrize(
    ("output", "code"),
    [
        ("FATAL:   the loss is NaN\n", 1),
        ("ERROR  : the loss is NaN\n", 1),
        ("srun: error: Unable to create step for job 12: Job/step already completing or completed\n", 0),
        # pyxis: slurm_spank_task_exit
        (
            "slurmstepd: error: pyxis: couldn't destroy shared memory: Invalid argument\n"
            "slurmstepd: error: spank: required plugin spank_pyxis.so: task_exit() failed with rc=-1\n",
            1,
        ),
    ],
)
def test_a_job_that_ran_keeps_its_own_result(output, code):
    assert step_output.why_not_started(output, code) is None


@each_release
def test_what_slurm_prints_after_the_error_does_not_hide_it(stepd):
    # Slurm 25.05: src/slurmd/slurmstepd/req.c
    ending = "*** STEP 12.1 ON n1 CANCELLED AT 2025-06-02T09:14:07 DUE TO TASK FAILURE ***"
    output = "RuntimeError: CUDA error: invalid device ordinal\n" + f"{stepd}{ending}\n" * 25
    assert diagnose(Evidence(output=output)).cause == "device_ordinal"
