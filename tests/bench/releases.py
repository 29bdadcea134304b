"""Earlier releases, installed from this repository's history."""

import fcntl
import shutil
import subprocess
import sys
import tempfile

from tests.bench.programs import REPOSITORY

FIRST, LAST = "463a386", "d274ce6"
"""The commits of versions 0.1 and 0.2."""


def install(commit):
    """Returns that commit's `launch`. It lies inside the checkout, which the tests' other users can read."""
    folder = REPOSITORY / ".bench" / f"released-{commit}"
    folder.parent.mkdir(exist_ok=True)
    with (folder.parent / "released.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            shutil.rmtree(folder, ignore_errors=True)
            with tempfile.TemporaryDirectory() as source:
                archive = subprocess.check_output(["git", "-c", "safe.directory=*", "archive", commit], cwd=REPOSITORY)
                subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
                uv = [sys.executable, "-m", "uv", "--quiet"]
                subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
                locked = ["--constraint", f"{source}/requirements-dev.txt", "--compile-bytecode"]
                subprocess.run([*uv, "pip", "install", "--python", folder, *locked, source], cwd="/", check=True)
            (folder / "installed").touch()
    return folder / "bin/launch"


class Release:
    """Runs an earlier release on a box."""

    def __init__(self, box, commit):
        self._box, self._launch = box, install(commit)

    def launch(self, *args, **options):
        return self._box.run([self._launch, *args], env={"PYTHONPATH": None}, **options)
