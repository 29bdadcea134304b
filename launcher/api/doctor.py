"""Whether jobs can run here: an image's fit to the GPUs, the machine's own checks, and a job that runs a kernel."""

import shutil
import sys
from pathlib import Path

from launcher import __version__
from launcher.api.submit import submit
from launcher.backends.machine import Check
from launcher.backends.registry import get_machine
from launcher.compat import Verdict, described_host, judge
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.job import Gpus, Job
from launcher.remote.calls import on, on_chosen_host, remote_callable, the_one_host
from launcher.runs.log import Stream
from launcher.settings.load import load_settings
from launcher.values import replace

_NOT_OF_A_LOGIN_NODE = ("engine", "driver", "GPUs", "suspension", "logout")
_PROBE = """
import torch
x = torch.ones(64, 64, device="cuda")
assert (x @ x).sum().item() == 64**3
print(torch.cuda.get_device_name(0))
"""


@on_chosen_host
def verdict_for(image: str, driver: str | None = None, gpus: tuple[str, ...] = ()) -> tuple[str | None, Verdict]:
    """Judge an image on this host, or on one that is described by its driver and the names of its GPUs.

    Return the driver's version and the verdict.
    """
    machine, found = get_machine(), None
    host = described_host(driver, gpus) if driver else machine.hardware()
    with suppress_and_log("look at the image, so it is judged by its name", LaunchError):
        found = machine.find_image(image)
    return host.driver, judge(image, found.env if found else None, host)


def examine(image: str, probe: bool) -> list[Check]:
    """Run every check, for that image. With `probe`, also run a CUDA kernel in it."""
    if (host := the_one_host()) is None:
        return _examine_here(image, probe)
    try:
        version = on(host, _version)()
    except LaunchError as error:
        return [Check.failure("ssh" if error.kind in ("ssh", "login", "unreachable") else "launcher", error)]
    way = [Check("ssh", "ok", f"{host} answers"), Check("launcher", "ok", version)]
    return way + on(host, _examine_here)(image, probe)


@remote_callable
def _version() -> str:
    return f"pyg-launch {__version__} at {sys.argv[0]}"


@remote_callable
def _examine_here(image: str, probe: bool) -> list[Check]:
    machine = get_machine()
    findings = machine.check(image)
    checks = list(findings.checks)
    failed = {check.name for check in checks if check.status == "failed"}
    if "engine" in failed and "settings" not in failed:
        if load_settings().backend == "slurm":  # A login node needs neither an engine nor a GPU.
            return [*(check for check in checks if check.name not in _NOT_OF_A_LOGIN_NODE), _sbatch()]
        if shutil.which("sbatch"):
            hint = "Add --on slurm to a launch, or set `backend: slurm` in the settings of that machine."
            checks.append(Check("slurm", "warning", "this may be a login node, which needs no engine", hint))
    if probe and any(check.status == "failed" for check in checks):
        checks.append(Check("probe", "skipped", "fix the failed checks first"))
    elif probe:  # It pulls the image, which the next check needs.
        try:
            checks.append(_probe(image))
        except LaunchError as error:
            checks.append(Check.failure("probe", error))
    if not findings.cards:
        return [*checks, Check("toolkit", "skipped", "needs an engine and a usable GPU")]
    return checks + machine.check_toolkit(image, findings)


def _sbatch() -> Check:
    if found := shutil.which("sbatch"):
        return Check("slurm", "ok", f"jobs go to {found}; `launch JOB.yaml --dry-run` shows what they ask for")
    hint = "Use a login node of the cluster. For --host, load its modules at the top of ~/.bashrc there."
    return Check("slurm", "failed", "there is no sbatch on the PATH", hint, Exit.UNAVAILABLE)


def _probe(image: str) -> Check:
    empty = Path(load_settings().state_dir, "probe")
    empty.mkdir(parents=True, exist_ok=True)
    job = Job("probe", "probe", str(empty), ("python", "-c", _PROBE), image=image, gpus=Gpus(memory_mib=1024))
    handle = submit(replace(job, timeout=300), wait=60, require_gpu=True, tied=True, on="docker")
    record = handle.wait()
    if record.state == "succeeded":
        lines = b"".join(data for stream, data in handle.logs() if stream is Stream.STDOUT).splitlines()
        return Check("probe", "ok", f"a CUDA kernel ran on {b''.join(lines[-1:]).decode(errors='replace')}")
    if record.error:
        raise LaunchError(record.exit_code or 1, record.error.kind, record.error.message, record.error.hint)
    hint = f"{record.diagnosis.hint if record.diagnosis else ''} `launch logs {record.id}` has its output.".strip()
    return Check("probe", "failed", f"the CUDA kernel did not run (exit {record.exit_code})", hint, Exit.UNFIT)
