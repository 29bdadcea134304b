"""Finds what a job of `--after` stands for, once its reruns are counted."""

from collections import Counter
from collections.abc import Sequence

from launcher.runs.outputs import Earlier
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.values import replace


def resolve(named: Record, history: History) -> Earlier:
    """Return the jobs to wait for and the output to mount.

    Reruns stand in for a job that did not succeed, and fill in a sweep's runs as they do in `launch results`.
    """
    itself = Earlier(named, (named,), named.output_dir)
    if _may_succeed(named) and not (named.is_sweep and named.rerun_of):
        return itself
    family = [
        replace(each, runs=tuple(history.runs_of(each))) if each.is_sweep else each
        for each in history.with_reruns([named.rerun_of or named.root])
    ]
    later = [each for each in reversed(family) if each.submitted_at > named.submitted_at]
    if not named.is_sweep:
        reruns = (run for each in later for run in each.runs_or_self if run.parameters == named.parameters)
        rerun = next(filter(_may_succeed, reruns), None)
        return Earlier(named, (rerun,), rerun.output_dir) if rerun else itself
    # A later sweep with other settings fills in nothing, but may be complete by itself.
    sweeps = [each for each in family if each.id == named.id]
    sweeps += [each for each in later if each.is_sweep and each.job.sweep == named.job.sweep]
    runs = next(filter(None, (_complete_runs(sweep, family) for sweep in sweeps)), None)
    return _from_runs(named, runs, family) if runs else itself


def _may_succeed(record: Record) -> bool:
    return record.active or record.state == "succeeded"


def _complete_runs(sweep: Record, family: Sequence[Record]) -> list[Record]:
    """Return a run for each point of a sweep's grid, in order; or none, unless all have succeeded or still may."""
    from launcher.results.points import points_of  # A launch without --after does not need it.

    if sweep.job.is_search and _may_succeed(sweep):  # It has taken on all that its forerunners had left.
        chain = (each for each in family if each.id in (*sweep.continues, sweep.id))
        return [run for _, run in sorted({run.number: run for each in chain for run in each.runs or ()}.items())]
    own = {run.number: run for run in sweep.runs or ()} if _may_succeed(sweep) else {}
    counted = (own.get(number, point.run) for number, point in enumerate(points_of([sweep], family, True), 1))
    runs = [run for run in counted if run and _may_succeed(run)]
    return runs if len(runs) == sweep.job.grid_size else []


def _from_runs(named: Record, runs: Sequence[Record], family: Sequence[Record]) -> Earlier:
    """Take the output folder of the sweep that has the most of these runs, and add the others to it."""
    roots = {each.id: each for each in family}
    shares = Counter(roots[run.root].output_dir for run in runs if run.sweep)
    folder = max(shares, key=shares.__getitem__, default=named.output_dir)
    others = {number: run for number, run in enumerate(runs, 1) if run.output_dir != f"{folder}/{number}"}
    awaited = (roots[root] for root in dict.fromkeys(run.root for run in runs))
    return Earlier(named, tuple(filter(_may_succeed, awaited)), folder, others)
