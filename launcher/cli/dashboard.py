"""The screen of `launch status`."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from launcher.backends.machine import GpuStatus, QueuedJob, RunningJob, Status
from launcher.cli.describe import best_settings, brief_metrics
from launcher.cli.output import printable
from launcher.placement.capacity import describe_process
from launcher.units import format_duration, format_size

_BAR = 20
_IDLE_WORTH_SHOWING_S = 5


def show(statuses: Iterator[Status], watch: bool) -> None:
    """Print the first status; with `watch`, one after the other."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    if watch and console.is_terminal:
        with Live(console=console, auto_refresh=False, screen=True) as live:
            while True:
                live.update(Group(*_parts(next(statuses))), refresh=True)
                time.sleep(1)
    console.print(Group(*_parts(next(statuses))))
    while watch:
        time.sleep(2)
        console.print("", Group(*_parts(next(statuses))))


def _parts(status: Status) -> Iterator[RenderableType]:
    for warning in status.warnings:
        yield _text(warning, "yellow")
    for host, driver in [(None, status.driver), *status.hosts.items()]:
        names = ("gpus", "running", "queued", "searches")
        own: dict[str, Any] = {name: [each for each in getattr(status, name) if each.host == host] for name in names}
        if status.hosts and (host or any(own.values())):
            yield _text(f"── {host or 'this machine'} ──", "bold")
        if host or any(own.values()) or not status.hosts:
            yield from _machine(Status(driver, warnings=status.warnings, **own))


def _machine(status: Status) -> Iterator[RenderableType]:
    if status.gpus:
        yield Text(f"driver {status.driver}    █ in use  ▒ promised  · available", "dim")
    elif not status.warnings and not any(job.backend == "slurm" for job in status.running):
        yield Text("This host has no NVIDIA GPU.", "dim")
    for gpu in status.gpus:
        yield _heading(gpu, max(len(each.name) for each in status.gpus))
        yield from [_text(f"    {gpu.drain}", "yellow")] if gpu.drain else []
        yield from (_job(job) for job in status.running if gpu.uuid in job.gpus)
        yield from (_text(f"    outside: {describe_process(process)}", "magenta") for process in gpu.outside)
    uuids = {gpu.uuid for gpu in status.gpus}
    groups = {
        "Without a GPU": [
            job for job in status.running if job.backend == "docker" and not (job.gpus or job.suspended_on)
        ],
        "Suspended": [job for job in status.running if job.suspended_on],
        "On a GPU that does not answer": [job for job in status.running if not uuids.issuperset(job.gpus)],
        "On Slurm": [job for job in status.running if job.backend == "slurm"],
    }
    for title, jobs in groups.items():
        if jobs:
            yield Text(title, "bold")
            yield from map(_job, jobs)
    for search in status.searches:
        yield _text(f"Best so far of {search.name} ({search.id})", "bold")
        yield from (_text(f"    {line}") for line in best_settings(search.best, search.objective))
    yield Text("")
    if status.queued:
        yield _queue(status.queued)
    else:
        yield Text("Nobody waits.", "dim")


def _heading(gpu: GpuStatus, name_width: int) -> Text:
    number = gpu.index if gpu.mig_instance is None else f"{gpu.index}:{gpu.mig_instance}"
    line = Text.assemble((f"GPU {number}", "bold"), f"  {gpu.name:{name_width}}  ")
    if gpu.fault:
        return line.append(gpu.fault, "red")
    if not gpu.total_mib:
        return line.append("idle" if gpu.idle else "in use")
    used = round(_BAR * (gpu.used_mib or 0) / gpu.total_mib)
    free = min(round(_BAR * gpu.available_mib / gpu.total_mib), _BAR - used) if gpu.jobs else _BAR - used
    line.append("█" * used, "cyan").append("▒" * (_BAR - used - free), "yellow").append("·" * free, "dim")
    if gpu.idle:
        return line.append(f"  idle, {format_size(gpu.total_mib)}", "" if gpu.drained else "green")
    busy = "" if gpu.busy_percent is None else f", {gpu.busy_percent}% busy"
    return line.append(f"  {format_size(gpu.available_mib)} of {format_size(gpu.total_mib)} available{busy}")


def _job(job: RunningJob) -> Text:
    whole, age = "whole GPUs" if len(job.gpus) > 1 else "whole GPU", format_duration(time.time() - job.since)
    facts = [
        job.gpus and (f"{format_size(job.gpu_memory_mib)} share" if job.gpu_memory_mib else whole),
        job.used_mib and f"uses {format_size(job.used_mib)}",
        job.cpus and f"{job.cpus} cores",
        job.ram_mib and f"{format_size(job.ram_mib)} RAM",
        job.preemptible and "preemptible",
        f"started {age} ago" if job.suspended_on else f"running for {age}",
        job.expected_end and f"about {_from_now(job.expected_end)} to go",
        job.ends_by and f"{_from_now(job.ends_by)} left",
        (job.idle_seconds or 0) >= _IDLE_WORTH_SHOWING_S and f"idle for {format_duration(job.idle_seconds or 0)}",
        *(f"port {port.host}" for port in job.ports),
    ]
    overgrown = job.gpu_memory_mib and (job.used_mib or 0) > job.gpu_memory_mib
    line = f"    {job.id}  {job.name}  {job.user}  {', '.join(fact for fact in facts if fact)}"
    return _text(f"{line}  {brief_metrics(job.metrics)}".rstrip(), "red" if overgrown else "")


def _queue(jobs: Sequence[QueuedJob]) -> Table:
    """Lay out the queue, without the columns that are empty."""
    rows = [
        {
            "queued": job.id,
            "name": job.name,
            "user": job.user,
            "priority": str(job.priority) if any(each.priority for each in jobs) else "",
            "needs": f"{job.runs} x {job.needs or 'a run'}" if job.runs > 1 else job.needs,
            "for": format_duration(time.time() - job.since),
            "expected start": f"in {_from_now(job.expected_start)}" if job.expected_start else "",
            "latest start": f"in {_from_now(job.starts_by)}" if job.starts_by else "",
            "why": f"to resume: {job.reason}" if job.phase == "suspended" else job.reason,
        }
        for job in jobs
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    table = Table(*header, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*(_text(row[name] or "-") for name in header))
    return table


def _from_now(moment: float) -> str:
    return format_duration(round(moment - time.time()))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
