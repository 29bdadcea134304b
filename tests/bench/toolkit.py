"""A box with stand-ins for the whole NVIDIA Container Toolkit, at the real one's paths.

Its engine and its commands share a mount namespace with an /etc, a /run and a /dev of their own.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.bench import programs
from tests.bench.box import Box
from tests.bench.engine import OwnEngine

_SET_UP = """
set -e
mount -t tmpfs none "$0" && cd "$0" && mkdir upper work dev dev/pts dev/shm
mount -t overlay overlay -o lowerdir=/etc,upperdir=upper,workdir=work /etc
rm -rf /etc/cdi /etc/nvidia-container-runtime
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/fd /dev/std* dev
for minor in 0 1 2 3; do mknod -m 666 dev/nvidia$minor c 195 $minor; done
mknod -m 666 dev/nvidiactl c 195 255
mount --bind /dev/pts dev/pts && mount --bind /dev/shm dev/shm && mount --rbind dev /dev
mount -t tmpfs none /run
mkdir /etc/cdi /run/cdi /etc/nvidia-container-runtime
echo up; exec cat
"""
# What `nvidia-ctk config default` writes in these tables.
_CONFIG = """[nvidia-container-runtime]
log-level = "info"
mode = "{mode}"

[nvidia-container-runtime.modes.cdi]
default-kind = "nvidia.com/gpu"
spec-dirs = ["/etc/cdi", "/var/run/cdi"]

[nvidia-container-runtime.modes.legacy]
cuda-compat-mode = "ldconfig"
"""


class ToolkitBox(Box):
    """The engine finds the `hook` on its PATH, and knows the `runtime`, which may be its `default`."""

    def __init__(self, hook=True, runtime=True, default="runc"):
        self._files = Path(tempfile.mkdtemp(prefix="toolkit-"))
        (self._files / "mounts").mkdir()
        command = ["unshare", "--mount", "--propagation", "private", "sh", "-c", _SET_UP, self._files / "mounts"]
        self._namespace = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._namespace.stdout.readline()
        self._enter = ["nsenter", "--mount", f"--target={self._namespace.pid}", "env"]
        self.set_mode("auto")
        self.hook = self._files / "nvidia-container-runtime-hook"
        if hook:
            shutil.copy(programs.hook(), self.hook)
        path = f"{self._files}:{os.environ['PATH']}"
        settings = {"default-runtime": default, "runtimes": {"nvidia": {"path": self._runtime()}} if runtime else {}}
        super().__init__(OwnEngine(False, [*self._enter, f"PATH={path}", f"BENCH_DAEMON_JSON={json.dumps(settings)}"]))
        self.env["PATH"] = path

    def _runtime(self):
        edit = f'{sys.executable} {Path(__file__).with_name("nvidia_runtime.py")} {self._files}/present.json "$@"'
        script = self._files / "nvidia-container-runtime"
        script.write_text(f'#!/bin/sh\ncase " $* " in *" create "*) {edit} || exit ;; esac\nexec runc "$@"\n')
        script.chmod(0o755)
        return str(script)

    def path(self, inside):
        """Where the test finds a file of this host."""
        return Path(f"/proc/{self._namespace.pid}/root{inside.replace('/var/run/', '/run/')}")

    def set_mode(self, mode):
        self.path("/etc/nvidia-container-runtime/config.toml").write_text(_CONFIG.format(mode=mode))

    def generate(self, output, **options):
        """As `nvidia-ctk cdi generate --output`."""
        self.path(output).write_text(yaml.safe_dump(self._specification(**options)))

    def describe(self, *args, **options):
        super().describe(*args, **options)
        self.tell_runtime()

    def tell_runtime(self, **options):
        """Sets the cards that the runtime finds through NVML."""
        (self._files / "present.json").write_text(json.dumps(self._specification(**options)))

    def _specification(self, **options):
        call = {"path": str(programs.hook()), "args": ["hook", "cdi"], "env": [f"BENCH_DIR={self.engine.dir}"]}
        return self.cdi_specification(call, **options)

    def spawn(self, command, **options):
        return super().spawn([*self._enter, f"--chdir={options.get('cwd', self.dir)}", *command], **options)

    def close(self):
        super().close()
        self.engine.close()
        self._namespace.communicate()
        shutil.rmtree(self._files)
