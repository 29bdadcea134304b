"""The host as a whole: who has used its GPUs, and which are closed to new jobs."""

import pwd
import time
from collections.abc import Iterator, Sequence

from launcher.backends.machine import Usage
from launcher.backends.registry import get_machine
from launcher.errors import usage_error
from launcher.host.identity import caller, user_name
from launcher.placement.pool import by_names
from launcher.remote.calls import on_chosen_host
from launcher.settings.drains import change_drains
from launcher.settings.load import load_settings
from launcher.settings.values import ALL_GPUS, MAX_REASON, Drain
from launcher.values import replace


@on_chosen_host
def usage(since: float = 0.0) -> list[Usage]:
    """Return the usage from that Unix time on, as each user's launchers have reported it. The largest is first."""
    return sorted(get_machine().usage(since, load_settings()), key=lambda each: (-each.gpu_hours, each.user))


@on_chosen_host
def current_drains() -> list[Drain]:
    """Return the drains that hold now."""
    return [each for each in load_settings().drains if each.holds_at(time.time())]


@on_chosen_host
def drain(*gpus: str | int, reason: str = "", for_user: str | None = None, until: float | None = None) -> list[Drain]:
    """Let these cards, or all, take no new job, and return the drains that hold now. Running jobs go on.

    It replaces their earlier drain. With `for_user` they still take that user's jobs.
    `until` is the Unix time at which the drain ends by itself.
    """
    if until is not None and until <= time.time():
        raise usage_error("the drain's end is in the past", "Give a later time, or a duration such as 2h.")
    if len(reason) > MAX_REASON:
        raise usage_error(f"the reason has {len(reason)} characters, and the limit is {MAX_REASON}", "Shorten it.")
    reason = " ".join(reason.encode(errors="replace").decode().split())
    user = None if for_user is None else _user(for_user)
    new = [Drain(uuid, reason, user, until, caller()) for uuid in _uuids(gpus)]
    replaced = {each.gpu for each in new}
    return change_drains(load_settings().site_file, lambda old: [*(d for d in old if d.gpu not in replaced), *new])


@on_chosen_host
def undrain(*gpus: str | int) -> list[Drain]:
    """Let these cards, or all, take jobs again, and return the drains that still hold."""
    uuids, settings = _uuids(gpus), load_settings()

    def remaining(drains: Sequence[Drain]) -> Iterator[Drain]:
        yield from (each for each in drains if each.gpu not in (ALL_GPUS, *uuids))
        if any(each.gpu == ALL_GPUS for each in drains):  # It goes on as a drain of each of the other cards.
            before = replace(settings, drains=tuple(drains))
            for gpu in get_machine().hardware().gpus:
                drain = before.drain_of(gpu.uuid, time.time())
                if drain and drain.gpu == ALL_GPUS and gpu.uuid not in uuids:
                    yield replace(drain, gpu=gpu.uuid)

    return change_drains(settings.site_file, (lambda _: []) if uuids == [ALL_GPUS] else remaining)


def _uuids(gpus: Sequence[str | int]) -> list[str]:
    """Naming all cards does not ask the driver, whose fault may be the very reason for the drain."""
    names = [name.strip() for each in gpus for name in str(each).split(",")]
    if not names or ALL_GPUS in names:
        return [ALL_GPUS]
    try:
        return [gpu.uuid for gpu in by_names(names, get_machine().hardware())]
    except ValueError as error:
        raise usage_error(f"there is no GPU {error}", "`launch status` shows the cards.") from None


def _user(name: str) -> str:
    if name.isascii() and name.isdigit() and len(name) <= 10:
        return user_name(int(name))
    try:
        return pwd.getpwnam(name).pw_name
    except (KeyError, ValueError):
        raise usage_error(f"this host has no user {name!r}", "Give the name that `launch status` shows.") from None
