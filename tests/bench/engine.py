"""The private engines that scripts/with-engine starts. The machine's own engine is never used."""

import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import docker

from tests.bench import images
from tests.bench.programs import REPOSITORY

ENGINE_KIND = os.environ.get("BENCH_ENGINE", "docker")


class Engine:
    def __init__(self, folder=None):
        """Connects to the engine in `folder`, by default the one that all tests share."""
        self.dir = Path(folder or os.environ.get("BENCH_DIR") or "/var/tmp/pyg-launch-bench").resolve()
        self.socket = self.dir / "docker.sock"
        self.url = f"unix://{self.socket}"
        try:
            self.docker = docker.APIClient(self.url, version="auto", timeout=120)
        except docker.errors.DockerException as error:
            raise ConnectionError(
                f"no bench engine answers at {self.url}: run this under `scripts/with-engine --private`"
            ) from error
        with (self.dir / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            images.ensure(self.docker, images.NGC_IMAGE)
            images.ensure(self.docker, images.BASH_IMAGE, bash=True)

    def close(self):
        self.docker.close()


class OwnEngine(Engine):
    """A throw-away engine. Without the `hook` it is one that lacks the NVIDIA Container Toolkit.

    `prefix` is a command through which it is started.
    """

    def __init__(self, hook=True, prefix=()):
        self._prefix = prefix
        self.dir = Path(tempfile.mkdtemp(prefix="engine-"))
        self._options = ["--private"] if hook else ["--private", "--no-hook"]
        self._script = None
        try:
            self.start()
            super().__init__(self.dir)
        except BaseException:
            self._remove()
            raise

    def start(self):
        # `cat` ends with its stdin, so the engine stops even if this process is killed.
        self._script = subprocess.Popen(
            [*self._prefix, REPOSITORY / "scripts/with-engine", *self._options, "sh", "-c", "echo up; exec cat"],
            env={**os.environ, "BENCH_DIR": str(self.dir)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._script.stdout.readline():
            raise ConnectionError(f"scripts/with-engine exited with {self._script.wait()}")

    def stop(self):
        """As `systemctl stop docker` does: running containers are stopped too."""
        script, self._script = self._script, None
        if script:
            script.communicate()

    @contextmanager
    def frozen(self, program="dockerd"):
        """Stops dockerd or its containerd with SIGSTOP. Containers run on."""
        pid = int((self.dir / {"dockerd": "pid", "containerd": "exec/containerd/containerd.pid"}[program]).read_text())
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):  # dockerd replaces a containerd that does not answer.
                os.kill(pid, signal.SIGCONT)

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        super().close()
        self._remove()

    def _remove(self):
        self.stop()
        # dockerd leaves the host's network namespace mounted in its folder.
        for line in reversed(Path("/proc/self/mounts").read_text().splitlines()):
            if Path(point := line.split()[1]).is_relative_to(self.dir):
                subprocess.run(["umount", "--lazy", point], check=True)
        shutil.rmtree(self.dir)
