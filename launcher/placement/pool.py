"""Turns a job's `gpus` into the cards that could ever serve it, or the reason why none could."""

from collections.abc import Sequence

from launcher.compat import Verdict
from launcher.errors import Exit, LaunchError
from launcher.host import Gpu, Host
from launcher.job import Job
from launcher.placement.reservation import Demand, Placement
from launcher.settings import Settings
from launcher.units import format_duration, format_size
from launcher.values import replace

EXCLUDED = "is kept out of the pool by the site's settings"


def demand_for(job: Job, host: Host, verdict: Verdict, settings: Settings, mask: str | None) -> Demand:
    """Work out a job's demand, or raise if this host can never meet it. `mask` is CUDA_VISIBLE_DEVICES."""
    wanted = job.gpus
    memory = wanted.memory_mib if isinstance(wanted.memory_mib, int) else None
    asked = _by_ids(wanted.ids, host) if wanted.ids else list(host.gpus)
    reasons = {each.gpu.uuid: each.reason for each in verdict.gpus if not each.ok}
    if not verdict.usable:
        raise verdict.refusal()

    visible = host.gpus if mask is None else _visible(mask, host.gpus)
    for gpu in asked:
        objections = [
            gpu not in visible and f"hidden by your CUDA_VISIBLE_DEVICES={mask}",
            wanted.model and wanted.model.lower() not in gpu.name.lower() and f"not of the model {wanted.model}",
            memory and gpu.total_mib and memory > gpu.total_mib and f"has only {gpu.total_mib} MiB",
            gpu.mig_instance is not None and wanted.count not in (1, "all") and "a job can use one MIG instance",
        ]
        if objection := next(filter(None, objections), None):
            reasons.setdefault(gpu.uuid, str(objection))

    pool = [gpu for gpu in asked if gpu.uuid not in reasons]
    # An excluded card stays in the pool, since it may come back while the job waits.
    usable = [gpu for gpu in pool if gpu not in _excluded(host, settings)]
    reasons |= {gpu.uuid: EXCLUDED for gpu in pool if gpu not in usable}
    if wanted.count == "all":
        pool = usable = [gpu for gpu in usable if gpu.mig_instance is None] or usable[:1]
    if wanted.order != "ids":
        pool.sort(key=host.gpus.index)
    count = max(len(pool), 1) if wanted.count == "all" else wanted.count
    if len(usable) < count:
        size = f" of {memory} MiB" if memory else ""
        lines = [f"{job.name} needs {count} GPU{'s' * (count > 1)}{size}, and this host can give it {len(usable)}"]
        lines += [f"  {gpu}: {reasons[gpu.uuid]}" for gpu in asked if gpu.uuid in reasons]
        hint = "Change what the job asks for under `gpus`; `launch status` shows the cards."
        if len(usable) + list(reasons.values()).count(EXCLUDED) >= count:
            hint = f"`exclude_gpus` in {settings.site_file or 'the settings'} keeps them out; ask the admin."
        raise _unfit("\n".join(lines), hint)

    share = None if wanted.exclusive else memory
    demand = Demand(tuple(gpu.uuid for gpu in pool), count, share, wanted.order)
    check_user_limit(demand, usable, settings)
    return demand


def with_exclusions(host: Host, settings: Settings) -> Host:
    """Mark the cards that the site excludes as faulty, so that no waiting job is placed there."""
    excluded = _excluded(host, settings)
    return replace(host, gpus=tuple(replace(g, fault=g.fault or EXCLUDED) if g in excluded else g for g in host.gpus))


def by_names(names: Sequence[str], host: Host) -> list[Gpu]:
    """Return the cards of these numbers or UUIDs. Raises ValueError for one that the host lacks."""
    for each in names:
        if not _matching(each, host.gpus):
            raise ValueError(f"{each}, and this host's GPUs are {', '.join(gpu.number for gpu in host.gpus) or 'none'}")
    return list(dict.fromkeys(gpu for each in names for gpu in _matching(each, host.gpus)))


def unknown_exclusions(host: Host, settings: Settings) -> list[str]:
    """Return the entries of `exclude_gpus` that name no card of this host."""
    return [each for each in settings.exclude_gpus if not _matching(each, host.gpus)]


def check_machine(job: Job, cpus: int, ram_mib: int) -> None:
    """Raise if the job asks for more cores or RAM than the host has."""
    if job.cpus and job.cpus > cpus:
        raise _unfit(f"{job.name} needs {job.cpus} cores, and this host has {cpus}", "Lower `cpus`.")
    if job.ram_mib and job.ram_mib > ram_mib:
        wanted, present = format_size(job.ram_mib), format_size(ram_mib)
        raise _unfit(f"{job.name} needs {wanted} of RAM, and this host has {present}", "Lower `ram`.")


def with_time_limit(job: Job, settings: Settings) -> Job:
    """Return the job with the site's longest time limit if it has none. Raise if it asks for more."""
    longest = settings.max_timeout
    if longest and job.timeout is not None and not 0 < job.timeout <= longest:
        asked = f"a timeout of {format_duration(job.timeout)}" if job.timeout else "no time limit"
        message = f"{job.name} asks for {asked}, and the site's max_timeout is {format_duration(longest)}"
        raise _unfit(message, "Lower `timeout`, and go on from a checkpoint with `launch rerun ID --resume`.")
    return replace(job, timeout=longest) if longest and job.timeout is None else job


def within_site_limit(timeout: float | None, settings: Settings) -> float | None:
    """Return a waiting job's time limit, cut to a `max_timeout` that the site has set since its submission."""
    return min(timeout or settings.max_timeout, settings.max_timeout) if settings.max_timeout else timeout


def fraction(share_mib: int | None, gpu: Gpu) -> float:
    """Return how much of a card a share is, for fairness and the per-user limit."""
    return min(share_mib / gpu.total_mib, 1.0) if share_mib and gpu.total_mib else 1.0


def size_of(placement: Placement, host: Host) -> float:
    """Return how many cards a placement takes, counting shares as fractions."""
    return sum(fraction(placement.share_mib, gpu) for gpu in host.cards(placement.gpus))


def _excluded(host: Host, settings: Settings) -> list[Gpu]:
    return [gpu for each in settings.exclude_gpus for gpu in _matching(each, host.gpus)]


def check_user_limit(demand: Demand, pool: Sequence[Gpu], settings: Settings) -> None:
    """Raise if a demand alone is more than the site allows a user."""
    least = sum(sorted(fraction(demand.share_mib, gpu) for gpu in pool)[: demand.count])
    if settings.gpus_per_user and least > settings.gpus_per_user:
        message = f"the job needs {demand}, and the site allows each user {settings.gpus_per_user}"
        raise _unfit(message, "Ask for fewer, or ask the admin to raise gpus_per_user.")


def _matching(name: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    if name.isascii() and name.isdigit():
        return [gpu for gpu in gpus if gpu.index == int(name)]
    is_uuid = name.startswith(("GPU-", "MIG-"))
    found = [gpu for gpu in gpus if gpu.number == name or (is_uuid and gpu.uuid.startswith(name))]
    return found if len(found) == 1 else []


def _by_ids(ids: Sequence[str], host: Host) -> list[Gpu]:
    try:
        return by_names(ids, host)
    except ValueError as error:
        raise _unfit(f"gpus.ids names {error}", "Correct `gpus.ids`.") from None


def _visible(mask: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """As CUDA reads the variable: the first invalid entry ends the list, and a repeated one empties it."""
    visible: list[Gpu] = []
    for entry in mask.split(","):
        found = _matching(entry.strip(), gpus)
        if not found:
            break
        if found[0] in visible:
            return []
        visible += found
    return visible


def _unfit(message: str, hint: str) -> LaunchError:
    return LaunchError(Exit.UNFIT, "never_fits", message, hint)
