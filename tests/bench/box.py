"""A stand-in host on a real engine, and the launcher run on it as a user runs it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from uuid import uuid4

import docker

from tests.bench import images
from tests.bench.engine import Engine
from tests.bench.machine import Machine
from tests.bench.programs import REPOSITORY
from tests.bench.users import as_user
from tests.bench.waiting import until

NOT_INHERITED = ("GITHUB_", "RUNNER_", "CUDA_VISIBLE_DEVICES", "LAUNCH_", "DOCKER_", "XDG_")


class Result(subprocess.CompletedProcess):
    @property
    def json(self):
        try:
            return json.loads(self.stdout)
        except ValueError:
            raise AssertionError(f"stdout is not JSON: {self}") from None


class Box(Machine):
    def __init__(self, engine=None):
        self.engine = engine or Engine()
        self.docker = self.engine.docker
        self.root = Path(tempfile.mkdtemp(prefix="box-")).resolve()
        self.dir = self.root / "project"
        self.config = self.root / "config.yaml"
        self.cdi_spec = self.engine.dir / f"cdi/{self.root.name}.json"
        self._images, self._started = [], []
        self.root.chmod(0o755)
        self.dir.mkdir()
        self.config.write_text("{}\n")
        # The launcher makes the shared folder itself, in a place like /var/tmp.
        (self.root / "tmp").mkdir()
        (self.root / "tmp").chmod(0o1777)
        super().__init__(self.root / "gpus")
        self.env = {
            **{name: value for name, value in os.environ.items() if _inherited(name)},
            **self.env,
            **self._home(os.getuid()),
            "PYTHONPATH": str(REPOSITORY),
            "DOCKER_HOST": self.engine.url,
            "LAUNCH_HOST_DIR": str(self.root / "tmp/pyg-launch"),
            "LAUNCH_CONFIG": str(self.config),
        }

    def _home(self, uid):
        home = self.root / f"home-{uid}"
        home.mkdir(mode=0o700, exist_ok=True)
        if not (plugins := home / ".docker/cli-plugins").exists():
            plugins.mkdir(parents=True)
            (plugins / "docker-buildx").symlink_to(self.engine.dir / "bin/docker-buildx")
        for path in (home, plugins.parent, plugins, plugins / "docker-buildx"):
            os.lchown(path, uid, -1)
        return {"HOME": str(home), "LAUNCH_STATE_DIR": f"{home}/state", "LAUNCH_DATA_DIR": f"{home}/data"}

    def _install(self, uuid):
        super()._install(uuid)
        with contextlib.suppress(FileExistsError):
            (self.engine.dir / "gpus" / uuid).symlink_to(self._folder)

    def describe(self, *args, **options):
        super().describe(*args, **options)
        if (hook := self.engine.dir / "bin/cdi-hook").exists():
            self._write_cdi_spec(hook)

    def _write_cdi_spec(self, hook):
        """Boxes share the engine, so only UUIDs can be their names."""
        call = {"path": str(hook), "args": ["hook", "cdi"], "env": [f"BENCH_DIR={hook.parents[1]}"]}
        spec = self.cdi_specification(call, naming=["uuid"])
        self.cdi_spec.unlink(missing_ok=True)
        if spec["devices"]:
            self.cdi_spec.with_suffix(".draft").write_text(json.dumps(spec))
            self.cdi_spec.with_suffix(".draft").rename(self.cdi_spec)

    def job(self, text, name="job.yaml"):
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def image(self, tag=None, **options):
        """A variant of the tiny image that lasts as long as the box. `images.ensure` has the options."""
        self._images.append(tag or f"pyg-launch-bench/derived:{uuid4().hex[:12]}")
        return images.ensure(self.docker, self._images[-1], **options)

    def spawn(self, command, *, env=None, user=None, docker_group=True, **options):
        """Starts any command on the box, in a session of its own. In `env`, None unsets a variable."""
        environment = dict(self.env)
        if user is not None:
            command = as_user(user, [self.engine.socket.stat().st_gid] if docker_group else [], command)
            environment |= {**self._home(user), "USER": f"user{user}", "LOGNAME": f"user{user}"}
        if (self.root / "boot_id").exists():
            script = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
            command = [
                "unshare",
                "--mount",
                "--propagation",
                "slave",
                "sh",
                "-c",
                script,
                self.root / "boot_id",
                *command,
            ]
        environment |= env or {}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            # Where the tests run in the background, SIGINT or SIGHUP may be ignored, and that is inherited.
            ["env", "--default-signal", *map(str, command)],
            env={name: str(value) for name, value in environment.items() if value is not None},
            **{**streams, "cwd": self.dir, "text": True, "start_new_session": True, **options},
        )
        self._started.append(process)
        return process

    def run(self, command, *, input=None, timeout=120, **options):
        """Runs any command on the box to its end."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.spawn(command, **options)
        stdout, stderr = process.communicate(input, timeout)
        return Result(command, process.returncode, stdout, stderr)

    def start(self, *args, **options):
        return self.spawn([sys.executable, "-m", "launcher", *args], **options)

    def launch(self, *args, **options):
        return self.run([sys.executable, "-m", "launcher", *args], **options)

    def reboot(self):
        """Every launcher dies, the engine stops its containers and comes back, and the kernel has another boot id."""
        until(lambda: not self._kill_processes())
        self.engine.restart()
        (self.root / "boot_id").write_text(f"{uuid4()}\n")
        (self.root / "boot_id").chmod(0o644)

    def containers(self):
        """The launcher's containers on this box, in all states."""
        listed = self.docker.containers(all=True, filters={"label": "pyg-launch.version"})
        return [container for container in listed if self._mounted_in(container)]

    def _mounted_in(self, container):
        return any(mount.get("Source", "").startswith(f"{self.root}/") for mount in container["Mounts"])

    def processes(self):
        """The PIDs of whatever was started on this box and still runs, supervisors included."""
        marks = [f"\0{name}={self.root}/".encode() for name in ("LAUNCH_HOST_DIR", "STAND_IN_HOST")]
        pids = []
        for pid in filter(str.isdigit, os.listdir("/proc")):  # A glob would raise for one that ends meanwhile.
            with contextlib.suppress(OSError):
                environment = b"\0" + Path("/proc", pid, "environ").read_bytes()
                if any(mark in environment for mark in marks):
                    pids.append(int(pid))
        return pids

    def enter(self, monkeypatch):
        for name in os.environ.keys() - self.env.keys():
            monkeypatch.delenv(name)
        super().enter(monkeypatch)

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(BrokenPipeError):
                    stream.close()
        until(lambda: not self._kill_processes())
        super().close()
        # The test may have stopped an engine of its own.
        if self.engine.socket.exists():
            until(lambda: not self._remove_containers(), 120)
            for tag in self._images:
                with contextlib.suppress(docker.errors.NotFound):
                    self.docker.remove_image(tag, force=True)
        for gpu in (self._folder / "use").iterdir():
            (self.engine.dir / "gpus" / gpu.name).unlink()
        self.cdi_spec.unlink(missing_ok=True)
        shutil.rmtree(self.root)

    def _kill_processes(self):
        pids = self.processes()
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return pids

    def _remove_containers(self):
        seen = {start.container for start in self.referee().starts}
        ours = [each for each in self.docker.containers(all=True) if each["Id"] in seen or self._mounted_in(each)]
        for container in ours:
            # It may be on its way out already; the next round shows whether it went.
            with contextlib.suppress(docker.errors.APIError):
                self.docker.kill(container)  # Podman's removal would wait out the grace.
            with contextlib.suppress(docker.errors.APIError):
                self.docker.remove_container(container, force=True)
        return ours


def _inherited(name):
    return name != "CI" and not name.startswith(NOT_INHERITED)
