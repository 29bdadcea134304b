"""Sends a job with its project and its secrets to another machine, and takes it in there."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from launcher.api.finding import remember_host
from launcher.api.handle import find_within
from launcher.errors import Exit, LaunchError, folder_error, suppress_and_log, usage_error
from launcher.host.files import atomic_write
from launcher.job import Job
from launcher.job.definition import Origin
from launcher.job.paths import locate_expanded
from launcher.project import git, manifest, storage
from launcher.project.mirror import Mirror, Piece, Upload
from launcher.remote.calls import on, remote_callable
from launcher.runs.paths import make_host_state, sent_dir
from launcher.runs.record import Record, new_id
from launcher.runs.store import History
from launcher.settings.load import load_settings
from launcher.timing import notices
from launcher.units import describe_names, format_size
from launcher.values import replace

T = TypeVar("T")

_BATCH_BYTES = 8 * 2**20
_STEERS_PROGRAMS = re.compile(
    r"HOME|PATH|TMPDIR|CI|LD_(LIBRARY_PATH|PRELOAD)|PYTHON[A-Z]+|XDG_\w+|CUDA_VISIBLE_DEVICES"
    r"|DOCKER_(HOST|CONTEXT|CONFIG|CERT_PATH|TLS_VERIFY)|LAUNCH_\w+"
)
"""A secret also reaches the job's supervisor, so these variables of an env file go as `env`, which is stored."""


class Shipment(Struct, frozen=True):
    """What goes with the call that starts a job. It is never stored."""

    id: str
    """The sender chooses it, so a call that is repeated starts nothing twice."""
    job: Job
    secrets: dict[str, str]
    key: str | None = None
    """Of the project that has been sent for it, if one has."""
    pieces: list[Piece] = []
    """The last of that project, which saves a round trip."""


def send(
    host: str, job: Job, start: Callable[[Shipment], T], is_recorded: bool = False, with_project: bool = True
) -> T:
    """Send what a job needs, and return what `start` makes of it. A recorded job has the host's paths already."""
    if not is_recorded:
        if job.build and not all(_lies_in(each, job.code) for each in (job.build.context, job.build.dockerfile)):
            raise usage_error(f"the Dockerfile and its folder must lie in {job.code} to go to {host}", "Set `code`.")
        job = replace(job, origin=Origin(job.code, _key_of(job.code), job.env_file))
    origin = job.origin if job.origin and job.origin.key == _key_of(job.origin.project) else None
    job, secrets = _with_secrets(job, origin)
    shipment = Shipment(new_id(), job, secrets)
    if origin and with_project:
        shipment = replace(shipment, key=origin.key, pieces=_send_project(host, shipment.id, job, origin))
    elif job.origin and with_project:
        notices.warning("the job came from another machine, so it runs the code that was last sent from there")
    remember_host(shipment.id, host)
    try:
        return start(shipment)
    except LaunchError as error:
        if error.kind in ("unreachable", "login"):
            error.hint = f"The job may have arrived. Before you launch it again, see `launch show {shipment.id}`."
        raise
    except BaseException:
        with suppress_and_log(f"withdraw the job from {host}", LaunchError):
            on(host, _withdraw, patience_s=0)(shipment.id, shipment.key)
        raise


@contextmanager
def received(shipment: Shipment) -> Iterator[Job]:
    """On the host: put the project and the secrets in place, and provide the job with this machine's paths."""
    mirror, job = _mirror(shipment.key or shipment.id), shipment.job
    os.environ.update(shipment.secrets)
    with mirror.lock():
        if shipment.key and not History(load_settings().state_dir).count_records(shipment.id):
            mirror.add(shipment.pieces)
            if replaced := mirror.apply(shipment.id):
                kept = mirror.replaced / shipment.id
                notices.warning("%s had been changed on the host, and is kept in %s", describe_names(replaced), kept)
        yield _moved(job, str(mirror.project.resolve())) if job.origin and job.code == job.origin.project else job


def accept(shipment: Shipment, start: Callable[[Job], object]) -> Record:
    """On the host: start a job unless an earlier call has, and return its record."""
    history = History(load_settings().state_dir)
    with received(shipment) as job:
        if not history.count_records(shipment.id):
            start(job)
    return history.get(shipment.id, with_runs=False)


def _key_of(project: str) -> str:
    """A laptop's name changes with its network, so it has a random one for this."""
    file = sent_dir(load_settings().state_dir) / "sender"
    if not file.exists():
        with suppress_and_log("name this machine", FileExistsError), atomic_write(file, replace=False) as stream:
            stream.write(os.urandom(8).hex().encode())
    label = re.sub(r"[^\w.-]+", "-", os.path.basename(project), flags=re.ASCII).strip("-.")[:40]
    return f"{label}-{storage.digest(file.read_bytes() + os.fsencode(project))[:12]}"


def _with_secrets(job: Job, origin: Origin | None) -> tuple[Job, dict[str, str]]:
    """The env files stay here, and their variables go as secrets."""
    job = job.without_sent_variables() if origin else job
    secrets = {name: os.environ[name] for name in job.secrets if name in os.environ}
    if not origin or not origin.env_file:
        return job, secrets
    from launcher.job.env_file import read_for_run

    values = read_for_run(replace(job, env_file=origin.env_file)).values
    origin = replace(origin, from_files=tuple(values))
    env = job.env | {name: values.pop(name) for name in origin.from_files if _STEERS_PROGRAMS.fullmatch(name)}
    return replace(job, env_file=(), env=env, secrets=(*job.secrets, *values), origin=origin), secrets | values


def _send_project(host: str, job_id: str, job: Job, origin: Origin) -> list[Piece]:
    """Send the contents that the host lacks, and return the last of them."""
    project, known_file = origin.project, sent_dir(load_settings().state_dir) / f"{origin.key}.json"
    if not os.path.isdir(project):
        raise usage_error(f"{project} is gone", "`launch rerun --same-code` runs the code as it was submitted.")
    status, is_first = git.status(project), not known_file.exists()
    if is_first and (staying := manifest.large_ignored(project)):
        notices.warning(
            "git ignores %s, so that stays here; `prepare` or `mounts` gives a job its data", describe_names(staying)
        )
    dockerfiles = [job.build.dockerfile] if job.build else []
    always = [os.path.relpath(each, job.code) for each in dockerfiles if _lies_in(each, job.code)]
    never = [os.path.relpath(each.path, project) for each in origin.env_file]
    try:
        files = manifest.manifest_of(project, status.ignored_folders, always, never, known_file)
        lacking = on(host, _begin)(origin.key, job_id, Upload(files, status))
        paths = {entry.digest: Path(project, name) for name, entry in files.items() if entry.digest in lacking}
        if (total := sum(path.lstat().st_size - lacking[digest] for digest, path in paths.items())) > _BATCH_BYTES:
            notices.warning("sending %s to %s", format_size(total / 2**20), host)
        batch, size = list[Piece](), 0
        for digest, path in paths.items():
            batch.append(Piece(digest, offset := lacking[digest], b""))  # An empty file has no other.
            for data in manifest.pieces_of(path, offset):
                batch.append(Piece(digest, offset, data))
                offset, size = offset + len(data), size + len(data)
                if size >= _BATCH_BYTES:
                    on(host, _add)(origin.key, batch)
                    batch, size = [], 0
    except OSError as error:
        raise folder_error(error) from None
    return batch


def _moved(job: Job, project: str) -> Job:
    """Paths in the sender's project move into the mirror. Other mounts are this machine's, as they were typed."""

    def moved(path: str) -> str:
        return os.path.normpath(os.path.join(project, os.path.relpath(path, job.code)))

    def source(path: str) -> str:
        try:
            found = moved(path) if _lies_in(path, job.code) else locate_expanded(path, Path(moved(job.file)).parent)
        except ValueError as error:
            raise usage_error(f"mounts: {error}", "A job's mounts are paths of its host.") from None
        if _lies_in(found, os.path.dirname(project)) and not os.path.exists(found):
            hint = "What git ignores, or lies outside `code`, stays. Copy it to the host, and mount it from there."
            raise LaunchError(Exit.JOB_FILE, "job_file", f"mounts: {path} has not been sent to the host", hint)
        return found

    build = job.build and replace(job.build, context=moved(job.build.context), dockerfile=moved(job.build.dockerfile))
    mounts = tuple(replace(each, source=source(each.source)) for each in job.mounts)
    return replace(job, code=project, file=moved(job.file), build=build, mounts=mounts)


def _lies_in(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def _mirror(key: str) -> Mirror:
    make_host_state(state_dir := load_settings().state_dir)
    return Mirror(state_dir, key)


@remote_callable
def _begin(key: str, job_id: str, upload: Upload) -> dict[str, int]:
    return _mirror(key).begin(job_id, upload)


@remote_callable
def _add(key: str, pieces: list[Piece]) -> None:
    _mirror(key).add(pieces)


@remote_callable
def _withdraw(job_id: str, key: str | None) -> None:
    with (mirror := _mirror(key or job_id)).lock():
        mirror.withdraw(job_id)
    if History(load_settings().state_dir).count_records(job_id):
        find_within(job_id).cancel()
