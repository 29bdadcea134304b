"""The dataset cache's side of `prepare`: one job at a time, and a result that is whole or absent.

What `creates` names lies at that path in the cache, for the first recipe that makes it. Any other recipe's result lies
under `.recipes/KEY`, and is mounted over that path for its jobs. No result is ever replaced.
"""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from launcher.diagnosis import Evidence, diagnose, find_failure
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host.files import file_lock, remove_tree
from launcher.job import DATA_DIR, Job, Mount, Prepare
from launcher.job.command import entrypoint_for_other_commands, fill
from launcher.plan.recipe import recipe_of
from launcher.values import replace

_RECIPES = ".recipes"
_FILES_TO_RECOGNISE_BY = 100


class PrepareError(LaunchError):
    """The `prepare` command has failed. It carries the cause, where the command's output shows one."""

    def __init__(self, code: int, output: str, data_dir: str) -> None:
        message = f"prepare failed with exit {code}, so the job did not start"
        super().__init__(code, "prepare", message, "Its output is above. The next run tries it again.")
        self.diagnosis = diagnose(Evidence(output=output, exit_code=code, data_dir=data_dir))
        self.failure = find_failure(output, code)


def prepare_once(
    job: Job,
    image_id: str,
    data_dir: str,
    code_dir: str,
    recipe_file: Path,
    run: Callable[[Job, str], tuple[int, str]],
    say: Callable[[str], None],
) -> None:
    """Run a job's `prepare` step, unless it is done already, and note in `recipe_file` whose result the job gets.

    `run` gets the step as a job and a key that names it. It runs that without a GPU, and returns its exit code and
    output.
    """
    if (step := job.prepare) is None or use_prepared(job, image_id, data_dir, code_dir, recipe_file):
        return
    cache = _cache(job, data_dir)
    key, work_dir = _key(step, job, image_id, cache), cache / ".prepare"
    make_shared(work_dir)
    with file_lock(work_dir / f"{key}.lock", lambda: say("waiting for another job that is preparing the same data")):
        if use_prepared(job, image_id, data_dir, code_dir, recipe_file):
            return
        say("preparing the data, without a GPU")
        recipe = recipe_of(step, job, code_dir)
        if step.creates is None:
            done = work_dir / f"{key}.done"
            done.unlink(missing_ok=True)
            _check(*run(_as_job(step, job, cache), key), data_dir)
            done.write_text(recipe)
            return
        for abandoned in work_dir.glob(f"{key}.staging-*"):
            remove_tree(abandoned)
        staging = work_dir / f"{key}.staging-{os.urandom(4).hex()}"
        staging.mkdir()
        try:
            _check(*run(_as_job(step, job, staging), key), data_dir)
            if not _has_files(staging / step.creates):
                message = f"prepare succeeded, but made no {DATA_DIR}/{step.creates}"
                raise LaunchError(Exit.JOB_FILE, "prepare", message, "Correct `creates`, or where the command writes.")
            if (place := _store(staging / step.creates, cache, step.creates, recipe)) != cache / step.creates:
                say(f"the cache has {step.creates} from another recipe, so this one's is kept in {place}")
            recipe_file.write_text(recipe)
        finally:
            remove_tree(staging)


def use_prepared(job: Job, image_id: str, data_dir: str, code_dir: str, recipe_file: Path) -> bool:
    """Tell whether a job has nothing left to prepare. If so, note in `recipe_file` whose result it gets."""
    if (step := job.prepare) is None:
        return True
    cache, recipe = _cache(job, data_dir), recipe_of(step, job, code_dir)
    if step.creates is None:
        return _text_of(cache / ".prepare" / f"{_key(step, job, image_id, cache)}.done") == recipe
    is_done = _has_files(cache / step.creates) and _has_files(_result(cache, step.creates, recipe))
    if is_done and recipe_file.parent.exists():  # A dry run has no folder.
        recipe_file.write_text(recipe)
    return is_done


def prepared_mounts(job: Job, mounts: Mapping[str, Mount], code_dir: str, recipe_file: Path | None) -> dict[str, Mount]:
    """Return, by target, what to add to a run's `mounts` for it to see the result of its own recipe."""
    if (step := job.prepare) is None or step.creates is None:
        return {}
    data, noted = mounts[DATA_DIR], recipe_file and _text_of(recipe_file)
    result = _result(Path(data.source), step.creates, noted or recipe_of(step, job, code_dir))
    if result == Path(data.source, step.creates) or not (noted or result.exists()):
        return {}
    targets = (str(Path(place, step.creates)) for place in (DATA_DIR, *job.data_at))
    return {target: Mount(str(result), target, data.read_only) for target in targets if target not in mounts}


def _cache(job: Job, data_dir: str) -> Path:
    return Path(next((mount.source for mount in job.mounts if mount.target == DATA_DIR), data_dir))


def _key(step: Prepare, job: Job, image_id: str, cache: Path) -> str:
    """Return a key that all steps share which write to the same place."""
    # `python download.py` is another command in another project.
    identity = (
        [step.creates] if step.creates else [step.command, step.variables(job.env), image_id, job.code, job.workdir]
    )
    return hashlib.sha256(json.dumps([str(cache), *identity]).encode()).hexdigest()[:16]


def _result(cache: Path, creates: str, recipe: str) -> Path:
    """Return where to look for a recipe's result. A dataset that no recipe has made counts for all of them."""
    is_in_place = _has_files(cache / creates) and _made_by(cache, creates) in (recipe, None)
    return cache / creates if is_in_place else cache / _RECIPES / recipe / creates


def _store(made: Path, cache: Path, creates: str, recipe: str) -> Path:
    """Move a recipe's result into the cache, and return where it lies."""
    place = cache / creates
    if _has_files(place):
        place = cache / _RECIPES / recipe / creates
    else:
        times = {os.path.relpath(file, made): _mtime(file) for file in islice(_files(made), _FILES_TO_RECOGNISE_BY)}
        _make_folders(cache, origins := _origins(cache, creates))
        # A new file each time, since the last may be another user's.
        (origins / str(time.time_ns())).write_text(json.dumps([recipe, times]))
    _make_folders(cache, place.parent)
    if not _has_files(place):
        remove_tree(place)  # At most empty folders.
        made.rename(place)
    return place


def _made_by(cache: Path, creates: str) -> str | None:
    """Return the recipe that has made a dataset, or None if none of the files is left that it wrote."""
    with suppress_and_log(f"see which recipe has made {creates}", OSError, ValueError):
        if origin := max(_origins(cache, creates).glob("*"), default=None):
            recipe, times = json.loads(origin.read_bytes())
            if any(_mtime(cache / creates / name) == mtime for name, mtime in times.items()):
                return str(recipe)
    return None


def _origins(cache: Path, creates: str) -> Path:
    """Return the folder whose newest file says which recipe has made a dataset, and when it wrote its files."""
    return cache / _RECIPES / "origins" / hashlib.sha256(os.fsencode(Path(creates))).hexdigest()[:16]


def _mtime(file: Path) -> int | None:
    return file.lstat().st_mtime_ns if os.path.lexists(file) else None


def _text_of(file: Path) -> str | None:
    return file.read_text() if file.exists() else None


def _has_files(path: Path) -> bool:
    """Tell whether a path holds a file. Empty folders prove nothing: one may have been some job's `workdir`."""
    return any(_files(path))


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for top, folders, files in os.walk(path):
        yield from (Path(top, name) for name in files)
        yield from (Path(top, name) for name in folders if Path(top, name).is_symlink())


def make_shared(folder: Path) -> None:
    """Make a folder as open as the one above it, whatever the umask: a site's cache is written by everyone."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with suppress_and_log(f"set the mode of {folder}", PermissionError):
            shutil.copymode(folder.parent, folder)


def _make_folders(cache: Path, folder: Path) -> None:
    """Make a folder of the cache and those above it, each as open as the cache."""
    for each in reversed((folder, *folder.parents)):
        if each.is_relative_to(cache):
            make_shared(each)


def _as_job(step: Prepare, job: Job, data: Path) -> Job:
    mounts = (*(mount for mount in job.mounts if mount.target != DATA_DIR), Mount(str(data), DATA_DIR))
    env = {name: fill(value, job.parameters) for name, value in job.env.items()}
    # As the caller, whatever the job's `user`: the cache is theirs, and so must be what goes into it.
    return replace(
        job,
        user="caller",
        prepare=None,
        command=step.command,
        entrypoint=entrypoint_for_other_commands(job),
        args=(),
        torchrun=False,
        mounts=mounts,
        env=env,
        timeout=None,
        sweep={},
        ranges={},
    )


def _check(code: int, output: str, data_dir: str) -> None:
    if code:
        raise PrepareError(code, output, data_dir)
