"""Who holds what on this host, and who waits."""

from dataclasses import dataclass, field

from launcher.api.handle import unfinished
from launcher.engine import Engine
from launcher.errors import LaunchError
from launcher.host import Gpu, GpuProcess
from launcher.host.nvml import Driver
from launcher.placement import Reservation
from launcher.placement.capacity import Occupancy, used_by
from launcher.runs.record import Record
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.policy import schedule
from launcher.scheduling.queue_dir import QueueDir
from launcher.settings import Settings
from launcher.settings.load import load_settings


@dataclass(frozen=True)
class GpuStatus:
    index: int
    mig_instance: int | None
    uuid: str
    name: str
    total_mib: int | None
    used_mib: int | None
    available_mib: int
    """What a share could get now."""
    idle: bool
    fault: str | None
    jobs: tuple[str, ...]
    outside: tuple[GpuProcess, ...]
    """Processes that cannot be traced to those jobs."""


@dataclass(frozen=True)
class RunningJob:
    id: str
    name: str
    user: str
    since: float
    gpus: tuple[str, ...] = ()
    gpu_memory_mib: int | None = None
    used_mib: int | None = None
    cpus: int = 0
    ram_mib: int = 0
    backend: str = "docker"


@dataclass(frozen=True)
class QueuedJob:
    id: str
    name: str
    user: str
    since: float
    reason: str
    needs: str = ""
    runs: int = 1
    priority: int = 0


@dataclass
class Status:
    driver: str | None = None
    gpus: list[GpuStatus] = field(default_factory=list)
    running: list[RunningJob] = field(default_factory=list)
    queued: list[QueuedJob] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class StatusReader:
    """For reading the status again and again: NVML can take seconds to start."""

    def __init__(self) -> None:
        self._settings = load_settings()
        self._desk: Allocator | None = None
        self._warnings: list[str] = []

    def read(self) -> Status:
        own = unfinished(self._settings)
        try:
            self._desk = self._desk or self._open(self._settings)
            found = _of_host(self._desk)
        except LaunchError:
            # A cluster's login node needs no engine.
            if "slurm" not in {self._settings.backend, *(record.backend for record in own)}:
                raise
            found = Status()
        found.warnings += self._warnings
        _add_own(found, own)
        return found

    def _open(self, settings: Settings) -> Allocator:
        engine, driver = Engine(), None
        engine.require_local()
        try:
            driver = Driver()
        except LaunchError as error:
            self._warnings = [f"{error.message} {error.hint}"]
        return Allocator(engine, driver, QueueDir(settings.host_dir), settings)


def status() -> Status:
    return StatusReader().read()


def _of_host(desk: Allocator) -> Status:
    occupancy = desk.snapshot()
    found = Status(occupancy.host.driver, [_gpu(gpu, occupancy) for gpu in occupancy.host.gpus])
    found.running = [_running(each, occupancy) for each in sorted(occupancy.reservations, key=lambda r: r.created)]
    for turn in schedule(desk.board.tickets(), occupancy).values():
        t, reason = turn.ticket, turn.reason or "starting"
        found.queued.append(QueuedJob(t.id, t.name, t.user, t.since, reason, str(t.demand), t.runs, t.priority))
    return found


def _gpu(gpu: Gpu, occupancy: Occupancy) -> GpuStatus:
    card = None if gpu.fault else occupancy.card(gpu)
    return GpuStatus(
        index=gpu.index,
        mig_instance=gpu.mig_instance,
        uuid=gpu.uuid,
        name=gpu.name,
        total_mib=gpu.total_mib,
        used_mib=gpu.used_mib,
        available_mib=card.offer_mib if card else 0,
        idle=bool(card and card.idle),
        fault=gpu.fault,
        jobs=tuple(holder.id for holder in occupancy.holders(gpu)),
        outside=tuple(occupancy.outsiders(gpu)),
    )


def _running(held: Reservation, occupancy: Occupancy) -> RunningJob:
    placement = held.placement
    used = max((used_by(held.container, gpu) for gpu in occupancy.host.gpus if gpu.uuid in placement.gpus), default=0)
    return RunningJob(
        id=held.id,
        name=held.name,
        user=held.user,
        since=held.created,
        gpus=placement.gpus,
        gpu_memory_mib=placement.share_mib,
        used_mib=used or None,
        cpus=len(placement.cores),
        ram_mib=placement.ram_mib,
    )


def _add_own(found: Status, own: list[Record]) -> None:
    """The caller's jobs that have neither a container nor a ticket: on a cluster, or not yet ready to queue."""
    shown = {job.id for job in found.running} | {job.id for job in found.queued}
    for record in own:
        if record.state == "queued" and record.id not in shown:
            reason = f"waiting for {record.waiting_for}" if record.waiting_for else "starting"
            found.queued.append(QueuedJob(record.id, record.name, record.user, record.submitted_at, reason))
        elif record.state == "running" and record.backend != "docker":
            since = record.started_at or record.submitted_at
            found.running.append(RunningJob(record.id, record.name, record.user, since, backend=record.backend))
