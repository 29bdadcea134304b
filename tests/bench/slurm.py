"""A real Slurm of two nodes on loopback, with its own munge key and no accounting."""

import contextlib
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.bench.machine import Machine
from tests.bench.programs import REPOSITORY
from tests.bench.users import as_user
from tests.bench.waiting import until

NODES = ("n1", "n2")
USER = pwd.getpwnam("nobody").pw_uid
"""Slurm runs jobs only for a uid with a passwd entry."""
PATH = f"{os.environ['PATH']}:/usr/sbin:{REPOSITORY}/.bench/tools/bin"

_CONFIG = """\
ClusterName=bench
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={dir}/munge.sock
StateSaveLocation={dir}/state
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/%n.pid
SlurmdSpoolDir={dir}/spool-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={dir}/task-prolog
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
MinJobAge=2
ReturnToService=2
GresTypes=gpu
PartitionName=gpu Nodes=ALL Default=YES
PartitionName=closed Nodes=ALL State=DOWN
"""
_NODE = "NodeName={} NodeHostname=localhost NodeAddr=127.0.0.1 Port={} CPUs=8 RealMemory=8000 Gres=gpu:2\n"
# Slurm adds what this prints to each task's environment, so that each node has a driver of its own.
_TASK_PROLOG = """\
#!/bin/sh
echo "export STAND_IN_HOST={dir}/gpus-$SLURMD_NODENAME"
echo "export LD_LIBRARY_PATH={driver}"
"""


def missing():
    """What keeps this machine from running the cluster."""
    programs = ("munged", "slurmctld", "slurmd", "sbatch", "apptainer")
    return [name for name in programs if not shutil.which(name, path=PATH)] + ["root"] * (os.getuid() != 0)


class Cluster:
    def __init__(self):
        self.dir = Path(tempfile.mkdtemp(prefix="slurm-")).resolve()
        self.dir.chmod(0o755)
        self.env = {"PATH": PATH, "SLURM_CONF": str(self.dir / "slurm.conf")}
        self.nodes = {name: Machine(self.dir / f"gpus-{name}") for name in NODES}
        self._daemons = []
        try:
            self._configure()
            self._start()
        except BaseException:
            self.close()
            raise

    def _configure(self):
        port, *ports = _free_ports(1 + len(NODES))
        nodes = "".join(map(_NODE.format, NODES, ports))
        driver = self.nodes[NODES[0]].env["LD_LIBRARY_PATH"]
        for name, text in {
            "slurm.conf": _CONFIG.format(dir=self.dir, port=port) + nodes,
            "gres.conf": "Name=gpu File=/dev/null Flags=nvidia_gpu_env\nName=gpu File=/dev/zero Flags=nvidia_gpu_env\n",
            "task-prolog": _TASK_PROLOG.format(dir=self.dir, driver=driver),
        }.items():
            (self.dir / name).write_text(text)
            (self.dir / name).chmod(0o755)
        for name in ("state", *(f"spool-{node}" for node in NODES)):
            (self.dir / name).mkdir()
        (self.dir / "munge.key").touch(0o600)
        (self.dir / "munge.key").write_bytes(os.urandom(128))

    def _start(self):
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self._daemon("munged", "-F", *(f"--{flag}={self.dir}/munge.{end}" for flag, end in files.items()))
        until((self.dir / "munge.sock").exists)
        self._daemon("slurmctld", "-D")
        for name in NODES:
            self._daemon("slurmd", "-D", "-N", name)
        try:
            until(lambda: self.run("sinfo", "-hN", "-p", "gpu", "-o", "%t").split() == ["idle"] * len(NODES))
        except TimeoutError:
            raise TimeoutError((self.dir / "log").read_text()) from None

    def _daemon(self, *command):
        # Slurm listens at the address of its host's name. `as_user` lets the jobs reach Python.
        on_loopback = ["unshare", "--uts", "sh", "-c", 'hostname localhost; umask 022; exec "$@"', "sh"]
        with (self.dir / "log").open("a") as log:
            command = as_user(0, [], [*on_loopback, "setpriv", "--pdeathsig", "TERM", *command])
            self._daemons.append(subprocess.Popen(command, env=self.env, stdout=log, stderr=log))

    def run(self, *command):
        """A command of Slurm's, as the administrator."""
        return subprocess.run(command, env=self.env, capture_output=True, text=True).stdout

    def as_sandbox(self, docker, image):
        """The engine's own layers, mounted for the nodes alone. A copy of a large image takes a minute."""
        layers = docker.inspect_image(image)["GraphDriver"]["Data"]
        folder = Path(tempfile.mkdtemp(dir=self.dir))
        mount = ["mount", "-t", "overlay", "-o", f"ro,lowerdir={layers['UpperDir']}:{layers['LowerDir']}"]
        for node in self._daemons[-len(NODES) :]:
            subprocess.run(["nsenter", "--mount", f"--target={node.pid}", *mount, "image", folder], check=True)
        folder.chmod(0o755)
        return folder

    def jobs(self):
        """The ids of those that wait or run."""
        return self.run("squeue", "--noheader", "--array", "--format=%i").split()

    def forget_ended_jobs(self):
        until(lambda: not self.run("squeue", "--noheader", "--states=all"), 90)

    def reset(self):
        self.run("scancel", f"--user={USER}", "--state=PENDING")
        self.run("scancel", f"--user={USER}", "--full", "--signal=KILL")
        until(lambda: not self.jobs())
        for node in self.nodes.values():
            node.describe()

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                daemon.wait(10)
            daemon.kill()
        shutil.rmtree(self.dir)


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
