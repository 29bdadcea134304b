"""Removes old runs, and the images that were built for them."""

import math
import os
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from launcher.api.records import stream_records
from launcher.backends.machine import BuiltImage
from launcher.backends.registry import get_machine
from launcher.errors import Exit, LaunchError, logger, suppress_and_log
from launcher.project.code import CodeStore
from launcher.runs import pending
from launcher.runs.paths import RunFolder, job_owning
from launcher.runs.record import Record, root_of
from launcher.runs.store import History
from launcher.settings.load import load_settings
from launcher.values import replace

BATCH_S = 2.0
"""For how long jobs are removed before new submissions get their turn."""


class OldRun(Struct, frozen=True):
    """A job or a sweep that can be removed, with its folders and their size."""

    id: str
    name: str
    finished_at: float
    folders: tuple[str, ...]
    bytes: int


class OldRuns(Struct, frozen=True):
    """The jobs that could be removed at one moment."""

    runs: list[OldRun]
    needs: Mapping[str, set[str]]
    """By job, the jobs that must stay if it stays."""
    listed_at: float


def old_runs(age: float) -> OldRuns:
    """Return the jobs that ended more than `age` seconds ago, except those that another job or a container needs.

    What a killed launch has left is among them, whatever its age.
    """
    state_dir, now = load_settings().state_dir, time.time()
    with pending.lock(state_dir):
        drafts, interrupted = pending.under_way(state_dir), pending.interrupted(state_dir)
    old = [(each.id, each.name, each.submitted_at, [each.id]) for each in interrupted if _is_leftover(each, state_dir)]
    needs: dict[str, set[str]] = defaultdict(set)
    staying = [*_mounted_jobs(state_dir), *(job for draft in drafts for job in _jobs_needed_by(draft, state_dir))]
    for record, runs in stream_records():
        needs[record.id].update(_jobs_needed_by(record, state_dir))
        if record.rerun_of and (record.is_sweep or record.rerun_of_run):  # It fills in that sweep's points.
            needs[record.rerun_of].add(record.id)
        if record.active or record.supervisor_pid or (record.finished_at or 0) > now - age:
            staying.append(record.id)
        else:
            old.append((record.id, record.name, record.finished_at or 0, [each.id for each in (record, *(runs or ()))]))
    in_use, found = _with_needs(staying, needs), []
    for job_id, name, finished_at, ids in old:
        if job_id not in in_use:
            folders = tuple(str(RunFolder(state_dir, each).path) for each in ids)
            found.append(OldRun(job_id, name, finished_at, folders, sum(map(_size, folders))))
    return OldRuns(found, needs, now)


def remove(old: OldRuns, on_progress: Callable[[int], None] = lambda count: None) -> list[OldRun]:
    """Remove these jobs' records, logs, code and output folders, and return those that were removed.

    A job that has come into use since it was listed stays, and so does a folder that was given with --output.
    While more is to come, `on_progress` gets the number of jobs that have been dealt with.
    """
    state_dir = load_settings().state_dir
    history, left, failure = History(state_dir), deque(old.runs), None
    removed: list[OldRun] = []
    while left:
        mounted, first = _mounted_jobs(state_dir), len(removed)
        with pending.lock(state_dir):
            jobs = [*pending.under_way(state_dir), *history.unfinished(), *history.newest_first(since=old.listed_at)]
            needed = (each for job in jobs for each in _jobs_needed_by(job, state_dir))
            in_use = _with_needs([*mounted, *needed], old.needs)
            for run in _next_batch(left):
                try:
                    if run.id not in in_use:
                        _remove_folders(run)
                        removed.append(run)
                except LaunchError as error:
                    logger.warning("%s", error)
                    failure = failure or error
            # On a full disk, the history cannot even delete a record until enough folders are gone.
            with suppress_and_log("delete records yet", LaunchError):
                history.forget(*(run.id for run in removed[first:]))
        if left:
            on_progress(len(old.runs) - len(left))
    history.forget(*(run.id for run in removed))
    with pending.lock(state_dir):
        for draft in pending.interrupted(state_dir):
            if not _is_leftover(draft, state_dir):
                pending.discard(state_dir, draft.id)
    with suppress_and_log("remove the stored code that no job has", OSError, ValueError):
        CodeStore(state_dir).remove_unused(RunFolder.all_frozen_code(state_dir))
    if failure:
        raise failure
    return removed


def old_images(age: float) -> list[BuiltImage]:
    """Return the images that were built for the caller, and that no job has used for `age` seconds."""
    cutoff = time.time() - age
    images = {image.name: image for image in get_machine().built_images(load_settings())}
    for record, _ in stream_records():
        used_at = math.inf if record.active else record.finished_at or 0
        for name in images.keys() & record.built_images:
            images[name] = replace(images[name], used_at=max(images[name].used_at, used_at))
    return [image for image in images.values() if image.used_at <= cutoff]


def remove_images(images: Sequence[BuiltImage]) -> None:
    """Remove these images. If the engine refuses one, the others still go, and its error is raised."""
    machine, settings, failure = get_machine(), load_settings(), None
    for image in images:
        try:
            machine.remove_image(image, settings)
        except LaunchError as error:
            logger.warning("%s", error)
            failure = failure or LaunchError(
                error.exit_code, error.kind, error.message, "`docker ps --all` shows what uses it."
            )
    if failure:
        raise failure


def _next_batch(left: deque[OldRun]) -> Iterator[OldRun]:
    """Take at least one job, and more until the time of a batch is up."""
    until = time.monotonic() + BATCH_S
    yield left.popleft()
    while left and time.monotonic() < until:
        yield left.popleft()


def _remove_folders(run: OldRun) -> None:
    for folder in filter(os.path.lexists, run.folders):
        try:
            shutil.rmtree(folder)
        except OSError as error:
            hint = "A job with `user: root` leaves files that only root can remove."
            raise LaunchError(Exit.UNAVAILABLE, "folder", f"cannot remove {folder}: {error.strerror}", hint) from None


def _is_leftover(draft: Record, state_dir: str) -> bool:
    """Tell whether an interrupted submission has left a folder, and no job that has or had a record."""
    folder = RunFolder(state_dir, draft.id)
    has_run = folder.log.exists() or any(files for _, _, files in os.walk(folder.output))
    return folder.path.exists() and not has_run and not History(state_dir).count_records(draft.id)


def _jobs_needed_by(record: Record, state_dir: str) -> Iterator[str]:
    """Yield the jobs that must stay if this one does, itself included."""
    yield record.id
    if record.rerun_of:  # Its results are whole only with that job's.
        yield record.rerun_of
    if record.output_dir != str(RunFolder(state_dir, record.id).output):  # It may have resumed an older job's.
        yield from _owners([record.output_dir], state_dir)
    if record.active:
        sources = (mount.source for mount in (*record.job.mounts, *record.job.inputs))
        yield from _owners([record.job.code, *sources], state_dir)
        yield from map(root_of, (*record.after, *record.requested_after))


def _with_needs(job_ids: Iterable[str], needs: Mapping[str, set[str]]) -> set[str]:
    """Return these jobs, those that they need, and so on."""
    found, new = set[str](), set(job_ids)
    while new:
        found |= new
        new = {needed for job_id in new for needed in needs.get(job_id, ())} - found
    return found


def _owners(paths: Iterable[str], state_dir: str) -> list[str]:
    return [root_of(owner) for path in paths if (owner := job_owning(path, state_dir))]


def _mounted_jobs(state_dir: str) -> list[str]:
    """Return the jobs of whose folders a running container mounts something."""
    with suppress_and_log("see what running containers mount", LaunchError):
        return _owners(get_machine().mounted_paths(), state_dir)
    return []


def _size(folder: str) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress_and_log("measure a file", OSError):
                size += os.lstat(os.path.join(parent, name)).st_size
    return size
