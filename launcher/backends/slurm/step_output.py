"""Reads how a step ended from what Slurm, pyxis and Apptainer printed, in the wording of each release."""

import re
import signal

# Slurm's src/common/log.c starts a line with the program's name, to which slurmstepd may add the node's. From 25.05
# slurmstepd gives the time instead. Before that, LogTimeFormat can ask for the time or for a thread's address.
# It is not anchored, since a progress bar may have left its line open.
_ERROR = r"(?:srun:|slurmstepd[\w.-]{0,64}:|\[[^][\n]{1,100}\]|0x[0-9a-f]{1,16}:) error: "
# _task_finish in Slurm's src/srun/launch.c
_TASK_ENDED = re.compile(
    rf"{_ERROR}\S+: tasks? [0-9,-]+: (?:Exited with exit code (?P<code>[0-9]+)|(?P<cause>.+?)(?: \(core dumped\))?)\n"
)
# The second is from Slurm's src/plugins/task/cgroup/task_cgroup_memory.c, which has `oom_kill` from 23.02.
_OUT_OF_MEMORY = re.compile(rf"{_ERROR}(?:\S+: tasks? \S+ Out Of Memory|Detected [0-9]+ oom[-_]kill event)")
# srun exits with 1 for a lack of memory, where Docker gives the code of SIGKILL.
_SIGNALS = {signal.strsignal(number): number for number in signal.Signals} | {"Out Of Memory": signal.SIGKILL}
_PYXIS_ERROR = re.compile(rf"{_ERROR}pyxis: +(?!printing |\[INFO\])(\S.*)")
_MOST_REASONS = 8

# Messages that show that the job's command never ran. The first group is the part to show, and the exit code is
# given where a job might print the same.
_START_FAILURES = (
    (r"(?m)^(FATAL:   .*)", 255),  # Apptainer: pkg/sylog/sylog.go
    # Apptainer: cmd/starter/c/starter.c
    (r"(?m)^(ERROR  : (?:Failed to create \w+ namespace|Could not write info to ).*)", 1),
    (r'(?m)^(Error for command "(?:run|exec)": unknown flag.*)', 1),  # Apptainer 1.0: its command line
    (rf"{_ERROR}(pyxis: couldn't start container)", None),  # pyxis up to 0.23: pyxis_slurmstepd.c
    (rf"{_ERROR}(spank: required plugin \S+: task_init\(\) failed)", None),  # Slurm: src/common/spank.c
    (rf"{_ERROR}(execve\(\): .*)", None),  # Slurm: src/slurmd/slurmstepd/task.c
    (rf"{_ERROR}(Unable to create step.*)", None),  # Slurm: src/srun/launch.c
    (rf"{_ERROR}((?:task [0-9]+ launch|Task launch for \S+) failed.*)", None),  # Slurm: src/api/step_launch.c
    (r"(?m)^(srun: unrecognized option.*)", None),  # getopt, where pyxis is missing or older than 0.15
)


def first_failure(stderr: str) -> int | None:
    """Return the exit code of the first task that srun reports as failed, in whole lines of its stderr."""
    for ended in _TASK_ENDED.finditer(stderr):
        if ended["code"]:
            return int(ended["code"])
        if number := _SIGNALS.get(ended["cause"]):
            return 128 + number
    return None


def ran_out_of_memory(output: str) -> bool:
    """Tell whether the kernel killed one of a step's processes for lack of RAM."""
    return bool(_OUT_OF_MEMORY.search(output))


def why_not_started(output: str, exit_code: int) -> str | None:
    """Return what a step's output says of a container that never started, or None if it did start."""
    for pattern, code in _START_FAILURES if exit_code else ():
        if code in (None, exit_code) and (said := re.search(pattern, output)):
            # Only pyxis's other lines give the reason, and each task repeats them.
            reasons = list(dict.fromkeys(_PYXIS_ERROR.findall(output)))
            return "\n  ".join(reasons[-_MOST_REASONS:]) or said[1]
    return None
