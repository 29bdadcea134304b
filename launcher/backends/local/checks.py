"""Checks this host. Each check stands alone, so that they all report even where everything is broken."""

import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from launcher.backends.machine import Check, Findings
from launcher.compat import Verdict, judge
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host import Gpu, Host
from launcher.host.gpu_reader import GpuReader
from launcher.host.identity import caller
from launcher.placement.pool import EXCLUDED, unknown_exclusions, with_exclusions
from launcher.runs.store import History
from launcher.runtime.docker import Runtime
from launcher.runtime.errors import EngineDownError, EngineTimeoutError
from launcher.runtime.gpu_access import GpuMethod
from launcher.runtime.gpu_proof import GpuProof
from launcher.scheduling.queue_dir import QueueDir
from launcher.scheduling.shared_folder import EngineAccess
from launcher.settings import Settings
from launcher.settings.load import load_settings, settings_files
from launcher.suspension.checks import host_problem, partial_host_problem
from launcher.units import format_size
from launcher.values import replace

T = TypeVar("T")

_ROOM_FOR_IMAGE_MIB = 30 * 1024
_ROOM_FOR_RUNS_MIB = 1024
_JOBS_TO_LOOK_AT = 20
_TOOLKIT_PROGRAMS = ("nvidia-container-runtime-hook", "nvidia-cdi-hook")


def check_host(image: str) -> Findings:
    """Check the settings, the folders, the engine, the driver and the GPUs, for that image."""
    checks: list[Check] = []

    def attempt(name: str, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except LaunchError as error:
            checks.append(Check.failure(name, error))
        return None

    if settings := attempt("settings", load_settings):
        checks += [*_settings(settings), *_folders(settings)]
        checks += filter(None, [attempt("history", lambda: _history(settings))])
    if engine := attempt("engine", Runtime.on_this_host):
        kind = f"rootless {engine.info.kind}" if engine.traits().rootless else engine.info.kind
        origin = ", from a snap" if engine.info.is_snap else ""
        checks.append(Check("engine", "ok", f"{kind} {engine.info.version}{origin}"))
        checks.append(Check("permissions", "ok", f"{caller()} may use the engine"))
        checks.append(_builder(engine))
    local = attempt("image", lambda: engine.find_image(image)) if engine else None
    if engine and checks[-1].status != "failed":  # Or we do not know whether the image is here.
        checks.append(Check("image", "ok", f"{image} is here" if local else f"{image} is pulled on first use"))
        checks.append(_disk("images", engine.info.image_folder, _ROOM_FOR_RUNS_MIB if local else _ROOM_FOR_IMAGE_MIB))
    host = attempt("driver", lambda: GpuReader().read())
    if host and settings:
        checks += _closed_gpus(host, settings)
        host = with_exclusions(host, settings)
    verdict = host and judge(image, local.env if local else None, host)
    if host and verdict:
        checks += [*_gpus(host, verdict), _suspension(host, settings)]
    return Findings([*checks, *_lingering()], host or Host(), verdict.usable if engine and verdict else ())


def check_toolkit(image: str, host: Host, cards: Sequence[Gpu]) -> list[Check]:
    """Ask for each card as a job would, in the first image that is here. Cards with the same result share a check."""
    engine = Runtime.on_this_host()
    if (local := next(filter(None, map(engine.find_image, _images(image))), None)) is None:
        return [_unproven_toolkit(engine, cards)]
    proof = GpuProof(engine, local.id, host)
    results: dict[Check, list[str]] = {}
    for gpu in cards:
        try:
            method = proof.prove_as_a_job(gpu).value
            result = Check("toolkit", "ok", f"a container that asks by {method} gets exactly its card")
        except (EngineDownError, EngineTimeoutError):
            raise
        except LaunchError as error:
            result = Check.failure("toolkit", error)
        results.setdefault(result, []).append(gpu.number)
    checks = [replace(each, detail=f"GPU {', '.join(numbers)}: {each.detail}") for each, numbers in results.items()]
    return [*checks, *_outdated_specs(engine, cards)] if not any(each.exit_code for each in checks) else checks


def _settings(settings: Settings) -> Iterator[Check]:
    yield Check("settings", "ok", ", ".join(map(str, settings_files())) or "no file; the defaults hold")
    for mount in settings.mounts:
        if not os.path.exists(mount.source):
            detail = f"every job mounts {mount.source}, which does not exist"
            yield Check("settings", "failed", detail, "Correct `mounts`.", Exit.UNAVAILABLE)
    if _lacks_default_acl(settings.data_dir):
        detail = f"the group may write to {settings.data_dir}, but not to the folders that jobs make in it"
        yield Check("settings", "warning", detail, f"setfacl -R -m g::rwX -m d:g::rwX {settings.data_dir}")


def _lacks_default_acl(folder: str) -> bool:
    """Tell whether a group shares the folder without a default ACL, which alone overrules a job's umask."""
    shared = stat.S_ISGID | stat.S_IWGRP
    with suppress_and_log("look at the dataset cache", OSError):
        return os.stat(folder).st_mode & shared == shared and "system.posix_acl_default" not in os.listxattr(folder)
    return False


def _folders(settings: Settings) -> Iterator[Check]:
    if problem := QueueDir(settings.host_dir, EngineAccess(None)).problem:
        hint = f"sudo chmod 1777 {settings.host_dir} {settings.host_dir}/*"
        yield Check("queue", "warning", f"{problem}; jobs run, but in no fair order", hint)
    else:
        yield Check("queue", "ok", f"shared in {settings.host_dir}")
    for name, folder in (("state", settings.state_dir), ("data", settings.data_dir)):
        if os.access(_existing(folder), os.W_OK):
            yield _disk(name, folder, _ROOM_FOR_RUNS_MIB)
        else:
            hint = f"export LAUNCH_{name.upper()}_DIR=<a folder of yours>"
            yield Check(f"disk: {name}", "failed", f"cannot write to {folder}", hint, Exit.UNAVAILABLE)


def _builder(engine: Runtime) -> Check:
    try:
        engine.check_builder()
    except LaunchError as error:
        return Check("builds", "warning", f"{error.message}, so jobs with `pip` or `image.build` fail", error.hint)
    return Check("builds", "ok", "`pip` and `image.build` have what they need")


def _history(settings: Settings) -> Check:
    history = History(settings.state_dir)
    history.check()
    return Check("history", "ok", str(history.file))


def _existing(folder: str) -> Path:
    return next(path for path in (Path(folder), *Path(folder).parents) if os.path.exists(path))


def _disk(name: str, folder: str, wanted_mib: int) -> Check:
    free = shutil.disk_usage(_existing(folder)).free // 2**20
    check = Check(f"disk: {name}", "ok", f"{format_size(free)} free in {folder}")
    hint = f"Make room for {format_size(wanted_mib)}: see `launch clean` and `docker system df`."
    if free < 16:
        return replace(check, status="failed", hint=hint, exit_code=Exit.UNAVAILABLE)
    return check if free >= wanted_mib else replace(check, status="warning", hint=hint)


def _closed_gpus(host: Host, settings: Settings) -> Iterator[Check]:
    """Warn of cards that take no job for now, and of exclusions that miss their card."""
    for unknown in unknown_exclusions(host, settings):
        detail = f"exclude_gpus names {unknown}, which this host does not have"
        yield Check("settings", "warning", detail, f"Correct {settings.site_file}; `launch status` shows the cards.")
    for gpu in host.gpus:
        if drain := settings.drain_of(gpu.uuid, time.time()):
            hint = f"An admin opens it with `launch undrain {gpu.number}`."
            yield Check("drains", "warning", f"GPU {gpu.number} is {drain}", hint)


def _gpus(host: Host, verdict: Verdict) -> Iterator[Check]:
    hint = "`exclude_gpus` in the site's settings keeps it out; ask the admin."
    cards = tuple(replace(each, hint=hint) if each.gpu.fault == EXCLUDED else each for each in verdict.gpus)
    verdict = replace(verdict, gpus=cards)
    if host.driver:
        yield Check("driver", "ok", host.driver)
    yield from (Check("host", "warning", warning) for warning in verdict.warnings)
    if not verdict.usable:
        refusal = verdict.refusal()
        yield Check("GPUs", "failed", refusal.message, refusal.hint, Exit.UNFIT)
        return
    for each in verdict.gpus:
        status: Literal["ok", "warning"] = "ok" if each.ok and not each.warning else "warning"
        yield Check(f"GPU {each.gpu.number}", status, each.warning or f"{each.gpu.name}: {each.reason}", each.hint)


def _suspension(host: Host, settings: Settings | None) -> Check:
    if (problem := host_problem(host) or partial_host_problem(host)) is None:
        return Check("suspension", "ok", "the driver can move a job to RAM, so `launch suspend` works here")
    detail = f"this host cannot suspend {'jobs' if host_problem(host) else 'most jobs'}: {problem}"
    if settings and settings.suspend_idle_after:
        return Check("suspension", "warning", detail, "So `suspend_idle_after` has no effect on them.")
    return Check("suspension", "ok", f"{detail}; preemptible ones are stopped instead")


def _images(image: str) -> Iterator[str]:
    """Yield the image, and then those in which the caller's latest jobs have had a GPU."""
    yield image
    with suppress_and_log("look up the images of earlier jobs", LaunchError):
        latest = list(History(load_settings().state_dir).newest_first(_JOBS_TO_LOOK_AT))
        yield from dict.fromkeys(each.image for each in latest if each.job.gpus.count and each.state == "succeeded")


def _outdated_specs(engine: Runtime, cards: Sequence[Gpu]) -> list[Check]:
    """Our jobs avoid the wrong names in a CDI specification, and other containers do not."""
    try:
        for access in engine.gpu_accesses():
            access.specs.check_uuids(cards)
    except LaunchError as error:
        return [Check("CDI", "warning", f"{error.message}; `docker run` may get the wrong card", error.hint)]
    return []


def _unproven_toolkit(engine: Runtime, cards: Sequence[Gpu]) -> Check:
    method = engine.gpu_request(cards).method
    unproven = "no card was tried: name an image that is here, or add --probe to pull this one"
    is_offered = method is not GpuMethod.HOOK and engine.info.kind == "Docker"
    if is_offered or "nvidia" in engine.info.runtimes or any(map(shutil.which, _TOOLKIT_PROGRAMS)):
        return Check("toolkit", "ok", f"it is installed, and jobs will ask by {method.value}; {unproven}")
    hint = "Install nvidia-container-toolkit, then `sudo systemctl restart docker`."
    if engine.info.is_snap:
        hint = "The snap brings its own, once the host's driver works: `sudo snap restart docker`. Install no other."
    return Check("toolkit", "warning", f"no sign of the NVIDIA Container Toolkit; {unproven}", hint)


def _lingering() -> Iterator[Check]:
    under_logind = os.path.isdir("/run/systemd/seats") and os.getuid() >= 1000
    if under_logind and not os.path.exists(f"/var/lib/systemd/linger/{caller()}"):
        detail = "logind may delete a running job's shared memory when you log out"
        yield Check("logout", "warning", detail, "loginctl enable-linger")
