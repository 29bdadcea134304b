"""The part of the status that is the same for every user: the cards, the reservations and the queue."""

import time
from collections.abc import Iterator

from launcher.backends.machine import GpuStatus, QueuedJob, RunningJob, Status
from launcher.host import Gpu
from launcher.host.identity import caller
from launcher.placement import Reservation
from launcher.placement.capacity import Occupancy, used_by
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.decision import Decision
from launcher.scheduling.forecast import expected_starts
from launcher.scheduling.policy import schedule
from launcher.scheduling.postings import Activity


def host_status(allocator: Allocator) -> Status:
    """End the reservations that have expired, and return the status of the host."""
    occupancy = allocator.reconcile()
    found = Status(occupancy.host.driver, [_gpu(gpu, occupancy) for gpu in occupancy.host.gpus])
    activities = allocator.queue_dir.activity.read()
    oldest_first = sorted(occupancy.reservations, key=lambda each: each.created)
    found.running = [_running(each, occupancy, activities.get(each.container)) for each in oldest_first]
    tickets = allocator.queue_dir.tickets()
    starts = expected_starts(tickets, occupancy) if tickets else {}
    for ticket_id, decision in schedule(tickets, occupancy).items():
        if decision.ticket.demand.count and not allocator.gpus:
            decision.reason = "waiting for the NVIDIA driver"
        found.queued.append(_queued(decision, starts.get(ticket_id)))
    found.warnings += _lost_card_warnings(found) if allocator.gpus else []
    return found


def _queued(decision: Decision, expected_start: float | None) -> QueuedJob:
    ticket = decision.ticket
    return QueuedJob(
        id=ticket.run_id,
        name=ticket.name,
        user=ticket.user,
        since=ticket.since,
        reason=decision.reason or "starting",
        needs=str(ticket.demand),
        runs=max(ticket.runs, ticket.backlog),
        priority=ticket.priority,
        expected_start=expected_start and min(expected_start, decision.starts_by or expected_start),
        starts_by=decision.starts_by,
        preemptible=ticket.is_preemptible,
        phase="suspended" if ticket.resumes else "queued",
    )


def _lost_card_warnings(found: Status) -> Iterator[str]:
    """Warn of jobs on a card that the driver no longer finds. It cannot even tell such a card's UUID."""
    uuids = {gpu.uuid for gpu in found.gpus}
    faults = [f"GPU {gpu.index} {gpu.fault}" for gpu in found.gpus if gpu.fault and not gpu.uuid.startswith("GPU-")]
    for job in found.running:
        if not uuids.issuperset(job.gpus):
            yield (
                f"{job.name} ({job.id}) has lost a GPU: {'; '.join(faults) or 'the driver no longer lists it'}. "
                "See `dmesg`, and cancel the job if it hangs."
            )


def _gpu(gpu: Gpu, occupancy: Occupancy) -> GpuStatus:
    card = None if gpu.fault else occupancy.card(gpu)
    drain = occupancy.settings.drain_of(gpu.uuid, occupancy.at)
    is_open = drain is None or drain.for_user == caller()
    return GpuStatus(
        index=gpu.index,
        mig_instance=gpu.mig_instance,
        uuid=gpu.uuid,
        name=gpu.name,
        total_mib=gpu.total_mib,
        used_mib=gpu.used_mib,
        available_mib=card.offer_mib if card and is_open else 0,
        idle=bool(card and card.idle),
        fault=gpu.fault,
        jobs=tuple(holder.id for holder in occupancy.holders(gpu)),
        outside=tuple(occupancy.outsiders(gpu)),
        busy_percent=gpu.busy_percent,
        drained=drain is not None,
        drain=drain,
    )


def _running(reservation: Reservation, occupancy: Occupancy, activity: Activity | None) -> RunningJob:
    placement = reservation.placement
    used = max(
        (used_by(reservation.container, gpu) for gpu in occupancy.host.gpus if gpu.uuid in placement.gpus), default=0
    )
    return RunningJob(
        id=reservation.id,
        name=reservation.name,
        user=reservation.user,
        since=reservation.created,
        gpus=placement.gpus,
        gpu_memory_mib=placement.share_mib,
        used_mib=used or None,
        cpus=len(placement.cores),
        ram_mib=placement.ram_mib,
        idle_seconds=_idle_seconds(activity) if activity else None,
        ends_by=reservation.ends_by,
        expected_end=reservation.expected_end(occupancy.at),
        preemptible=reservation.is_preemptible,
        phase="suspended" if reservation.suspended_on else "running",
        suspended_on=reservation.suspended_on,
    )


def _idle_seconds(activity: Activity) -> float:
    return round(max(time.time() - activity.idle_since, 0), 1) if activity.idle_since else 0.0
