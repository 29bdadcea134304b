"""Expands a sweep into its runs, and sums up their states."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from launcher.job.command import fill
from launcher.plan import run_name
from launcher.runs.record import Record


def with_runs(record: Record, numbers: Collection[int]) -> Record:
    """Turn a new record into a sweep's, with a run for each of those points of the grid, counted from 1."""
    runs = []
    wanted = set(numbers)
    for number, job in enumerate(record.job.runs(), 1):
        if number in wanted:
            run_id = f"{record.id}-{number}"
            run = replace(record, id=run_id, name=run_name(job, run_id), job=job, parameters=job.parameters)
            run = replace(run, resumes=tuple(f"{earlier}-{number}" for earlier in record.resumes))
            runs.append(replace(run, runs=None, sweep=record.id, output_dir=f"{record.output_dir}/{number}"))
    name = fill(record.job.name, {"job.id": record.id} | dict.fromkeys(record.job.sweep, "*"))
    return replace(record, name=name, parameters={}, runs=tuple(runs))


def count_states(runs: Iterable[Record]) -> str:
    """Sum up runs as in `3 queued, 1 running`."""
    return ", ".join(f"{count} {state}" for state, count in sorted(Counter(run.state for run in runs).items()))
