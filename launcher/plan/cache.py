"""The dataset cache's side of `prepare`: one job at a time, and a result that is whole or absent."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.errors import Exit, LaunchError
from launcher.host.locks import in_turn
from launcher.job import DATA_DIR, Job, Mount, Prepare
from launcher.job.command import fill


def prepare_once(
    step: Prepare,
    job: Job,
    image_id: str,
    data_dir: str,
    run: Callable[[Job, str], int],
    say: Callable[[str], None],
) -> None:
    """`run` gets the step as a job and a key that names it, runs it without a GPU and gives its exit code."""
    cache, key, done = _places(step, job, image_id, data_dir)
    ledger = cache / ".prepare"
    if _has_files(done):
        return
    make_shared(ledger)
    with in_turn(ledger / f"{key}.lock", lambda: say("waiting for another job that is preparing the same data")):
        if _has_files(done):
            return
        say("preparing the data, without a GPU")
        if step.creates is None:
            _check(run(_as_job(step, job, cache), key))
            done.touch()
            return
        for abandoned in ledger.glob(f"{key}.staging-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = ledger / f"{key}.staging-{os.urandom(4).hex()}"
        staging.mkdir()
        try:
            _check(run(_as_job(step, job, staging), key))
            if not _has_files(staging / step.creates):
                message = f"prepare succeeded, but made no {DATA_DIR}/{step.creates}"
                raise LaunchError(Exit.JOB_FILE, "prepare", message, "Correct `creates`, or where the command writes.")
            make_shared(done.parent)
            shutil.rmtree(done, ignore_errors=True)  # At most empty folders.
            (staging / step.creates).rename(done)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def is_prepared(step: Prepare, job: Job, image_id: str, data_dir: str) -> bool:
    return _has_files(_places(step, job, image_id, data_dir)[2])


def _places(step: Prepare, job: Job, image_id: str, data_dir: str) -> tuple[Path, str, Path]:
    """The cache, the step's key, and what exists once it is done."""
    cache = Path(next((mount.source for mount in job.mounts if mount.target == DATA_DIR), data_dir))
    # `python download.py` is another command in another project.
    identity = (
        [step.creates] if step.creates else [step.command, step.variables(job.env), image_id, job.code, job.workdir]
    )
    key = hashlib.sha256(json.dumps([str(cache), *identity]).encode()).hexdigest()[:16]
    return cache, key, cache / (step.creates or f".prepare/{key}.done")


def _has_files(path: Path) -> bool:
    """Empty folders prove nothing: one may have been made as some job's `workdir`."""
    return path.is_file() or any(
        files or any(Path(top, f).is_symlink() for f in folders) for top, folders, files in os.walk(path)
    )


def make_shared(folder: Path) -> None:
    """As open as the folder above it, whatever the umask: a site's cache is written by everyone."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(PermissionError):
            shutil.copymode(folder.parent, folder)


def _as_job(step: Prepare, job: Job, data: Path) -> Job:
    mounts = (*(mount for mount in job.mounts if mount.target != DATA_DIR), Mount(str(data), DATA_DIR))
    env = {name: fill(value, job.parameters) for name, value in job.env.items()}
    # As the caller, whatever the job's `user`: the cache is theirs, and so must be what goes into it.
    return replace(
        job,
        user="caller",
        command=step.command,
        args=(),
        torchrun=False,
        mounts=mounts,
        env=env,
        timeout=None,
        sweep={},
    )


def _check(code: int) -> None:
    if code:
        message = f"prepare failed with exit {code}, so the job did not start"
        raise LaunchError(code, "prepare", message, "Its output is above. The next run tries it again.")
