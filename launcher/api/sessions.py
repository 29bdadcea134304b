"""Shells and notebooks, which are jobs with a command of ours, and further processes in a job that runs."""

import math
import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from msgspec import Struct

from launcher.api.handle import Handle
from launcher.api.sending import Shipment, accept
from launcher.api.submit import Options, host_for_job, start_on, submission_for, submit_to_backend
from launcher.backends.registry import get_backend
from launcher.chosen_host import is_elsewhere
from launcher.errors import Exit, LaunchError, suppress_and_log, usage_error
from launcher.job import Job
from launcher.job.command import entrypoint_for_other_commands
from launcher.plan.ports import bind
from launcher.remote.calls import on, remote_callable
from launcher.runs.record import Record
from launcher.runs.submission import Submission
from launcher.values import replace

if TYPE_CHECKING:
    from launcher.runtime.docker.process import Process

_SHELL = ("sh", "-c", "command -v bash >/dev/null && exec bash; exec sh")

_TOKEN = "JUPYTER_TOKEN"


class Notebook(Struct, frozen=True):
    """A JupyterLab server that has been submitted."""

    handle: Handle
    port: int
    url: str
    """Holds the token, and is stored nowhere."""
    port_on_host: int

    def answers(self) -> bool:
        """Tell whether the server takes connections yet."""
        with suppress_and_log("ask whether the notebook is up", LaunchError):
            return on(self.handle.host, _answers)(self.port_on_host)  # A tunnel takes connections at once.
        return False


@remote_callable
def _answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def shell_submission(job: Job, terminal: int, idle: float | None, options: Options) -> Submission:
    """Return the submission of a shell, which takes the terminal over until it exits, and ends with this process."""
    job = replace(_session(job, "shell", _SHELL), stop_grace=0)  # An interactive shell ignores SIGTERM.
    job = replace(job, env={"TERM": os.environ.get("TERM", "xterm")} | job.env)
    options = options | {"terminal": terminal, "on": "docker"}
    return replace(submission_for(job, options), idle=idle)


def notebook(job: Job, port: int | None, idle: float | None, options: Options) -> Notebook:
    """Submit a JupyterLab server on that port, or on a free one."""
    token, port = os.urandom(24).hex(), _free_port(port or 0)
    if not is_elsewhere():
        handle = _start_notebook(job, theirs := port, idle, options, token)
    else:
        more = {"idle": idle, "token": token}
        handle = start_on(host_for_job(job, options), job, options, _notebook_here, more)
        (theirs,) = (int(word.partition("=")[2]) for word in handle.record().job.command if word.startswith("--port="))
        handle.tunnels().open(theirs, port)
    return Notebook(handle, port, f"http://127.0.0.1:{port}/lab?token={token}", theirs)


@remote_callable
def _notebook_here(shipment: Shipment, options: dict[str, Any]) -> Record:
    idle, token, chosen = options.pop("idle"), options.pop("token"), cast(Options, options)
    return accept(shipment, lambda job: _start_notebook(job, _free_port(0), idle, chosen, token))


def _start_notebook(job: Job, port: int, idle: float | None, options: Options, token: str) -> Handle:
    secrets = {_TOKEN: token}
    flags = ["--ip=127.0.0.1", f"--port={port}", "--port-retries=0", "--no-browser", "--allow-root"]
    if idle:
        # Idle kernels go after half the time, and the server after the other half. NGC's JupyterLab 2 is a NotebookApp.
        half = math.ceil(idle / 2)
        flags += [f"--{app}.shutdown_no_activity_timeout={half}" for app in ("ServerApp", "NotebookApp")]
        kernels = {"cull_idle_timeout": half, "cull_interval": min(half, 60), "cull_connected": True}
        flags += [f"--MappingKernelManager.{name}={value}" for name, value in kernels.items()]
    job = _session(job, "notebook", ("jupyter", "lab", *flags))
    job = replace(job, network="host", ipc="host", shm_size_mib=None, ports=(), secrets=(*job.secrets, _TOKEN))
    options = options | {"on": "docker"}
    return submit_to_backend(replace(submission_for(job, options, secrets), runs=()), secrets)


def start_process(record: Record, command: Sequence[str], terminal: bool) -> "Process":
    """Start a command, or without one a shell, in a running job's container. It ends with the job at the latest."""
    if record.is_sweep:
        running = ", ".join([run.id for run in record.runs_or_self if run.state == "running"][:8])
        hint = f"Name one of its runs that is under way: {running}" if running else "None of its runs is under way."
        raise usage_error(f"{record.name} ({record.id}) is a sweep", hint)
    # Through `env`, a program that is missing gives 127 and a message on stderr, as in a shell.
    return get_backend(record.backend).start_process(record, ("env", *command) if command else _SHELL, terminal)


def _session(job: Job, kind: Literal["shell", "notebook"], command: tuple[str, ...]) -> Job:
    name = kind if job.name == kind else f"{job.name}-{kind}"
    return replace(
        next(job.runs()),
        name=name,
        session=kind,
        command=command,
        entrypoint=entrypoint_for_other_commands(job),
        args=(),
        torchrun=False,
        retries=0,
        idle_timeout=None,
        snapshot=False,
        in_place=True,
        nodes=1,
        metrics=None,
        objective=None,
        preemptible=False,
    )


def _free_port(port: int) -> int:
    if (probe := bind(port)) is None:
        message = f"cannot use port {port}: it is taken, or only root may open it"
        raise LaunchError(Exit.USAGE, "port_in_use", message, "Drop --port to get a free one.")
    with probe:
        return int(probe.getsockname()[1])
