"""Calls Slurm's commands. None needs accounting."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from msgspec import Struct

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.timing import notice_if_slow

_TIMEOUT_S = 120
# https://slurm.schedmd.com/squeue.html, "Job state codes"
_FAILED = ("BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")
_ENDED = ("COMPLETED", "CANCELLED", "PREEMPTED", *_FAILED)
# From Slurm's src/sbatch/opt.c: these would make sbatch wait for the job's end, make a single job an array, or send
# it to a cluster that squeue does not list.
_UNWANTED_BY_SBATCH = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_CLUSTERS")
# People set these as filters or to look at another cluster, which would hide our jobs.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SLURM_CLUSTERS")


class QueueEntry(Struct, frozen=True):
    """A job, or one task of an array, as the controller has it."""

    id: str
    """As in 12, or 12_3 for a task."""
    number: str
    """A task has one of its own once it runs."""
    state: str
    reason: str
    name: str

    @property
    def ended(self) -> bool:
        """Whether its state is a final one."""
        return self.state in _ENDED

    @property
    def is_held(self) -> bool:
        """Whether its owner has held it."""
        return self.reason == "JobHeldUser"


def own_jobs() -> list[QueueEntry]:
    """List the caller's jobs, with those that have ended and are not yet forgotten."""
    return _squeue(f"--user={os.getuid()}")


def job(slurm_id: str) -> QueueEntry | None:
    """Look up one job."""
    return next(iter(_squeue(f"--jobs={slurm_id}")), None)


def _squeue(which: str) -> list[QueueEntry]:
    listed = call(["squeue", which, "--all", "--array", "--states=all", "--noheader", "--format=%i|%A|%T|%r|%j"])
    rows = (line.split("|", 4) for line in listed.splitlines())
    return [QueueEntry(*row) for row in rows if len(row) == 5]


def sbatch(script: str, secrets: Mapping[str, str]) -> str:
    """Submit a script and return the job's id. Its options are given again, since SBATCH_* would overrule it."""
    options = re.findall(r"(?m)^#SBATCH (.*)", script.partition("\n\n")[0])
    # From inside another job, its variables would steer this one's steps. The caller's cards are not the node's.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SLURM_CONF") or not name.startswith(("SLURM_", "SRUN_", "CUDA_VISIBLE_DEVICES"))
        if name not in _UNWANTED_BY_SBATCH
    }
    printed = call(["sbatch", "--parsable", *options], script, inherited | dict(secrets))
    return printed.strip().rpartition("\n")[2].partition(";")[0]


def address(slurm_id: str, number: str) -> str:
    """Return the id under which a running job takes a signal.

    Slurm 22.05 refuses 12_3 while other tasks of the array wait. The task that starts last has the number of the whole
    array, but by then none waits.
    """
    return slurm_id if slurm_id.startswith(f"{number}_") else number


def scancel(*options: str) -> None:
    """Call scancel, which is silent about jobs that have ended."""
    call(["scancel", "--quiet", *options])


def pyxis_options() -> set[str]:
    """Return the options that pyxis adds to srun. There are none where it is not installed."""
    with suppress_and_log("see whether srun has pyxis", LaunchError):
        listed = set(re.findall(r"--container-[a-z-]+", call(["srun", "--help"])))
        return listed if "--container-image" in listed else set()
    return set()


def call(command: Sequence[str], stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    """Run a command with a time limit, and return its stdout. Raise if it fails."""
    if env is None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    try:
        with notice_if_slow(f"`{command[0]}`"):
            done = subprocess.run(
                command,
                input=os.fsencode(stdin),
                env=env,
                capture_output=True,
                timeout=_TIMEOUT_S,
                start_new_session=True,
            )
    except OSError as error:
        hint = "Run this on a login node of the cluster, or use --on docker."
        raise LaunchError(Exit.UNAVAILABLE, "cluster", f"cannot run {command[0]}: {error.strerror}", hint) from None
    except subprocess.TimeoutExpired:
        raise _refusal(f"{command[0]} gave no answer within {_TIMEOUT_S}s") from None
    if done.returncode:
        raise _refusal(done.stderr.decode(errors="replace").strip() or f"{command[0]} exited with {done.returncode}")
    return done.stdout.decode(errors="replace")


def _refusal(said: str) -> LaunchError:
    hint = "`scontrol ping` shows whether the controller is up, and `sinfo -o '%P %G %c %m %l'` what it offers."
    return LaunchError(Exit.UNAVAILABLE, "cluster", said, hint)
