"""A search as its records show it. A trial is one draw, with a run for each seed.

The trials that agree in all other listed parameters form a study, and only they are compared.
"""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

from launcher.errors import Exit, LaunchError
from launcher.job import Job, Objective
from launcher.results.values import is_number
from launcher.runs.record import BestTrial, Record
from launcher.units import describe_names


class Trial(Struct):
    """The runs of one draw in one study."""

    study: tuple[str, ...]
    """The values of the listed parameters."""
    number: int
    """Counted from 0 within its study."""
    draw: dict[str, str] | None = None
    """The values of the searched parameters, once one of its runs has had them."""
    runs: dict[int, Record] = {}
    """By their numbers."""

    @property
    def means(self) -> dict[str, float]:
        """The mean of each metric that is a number in all its runs. It is empty until all have succeeded."""
        if not self.has_succeeded:
            return {}
        reports = [run.metrics for run in self.runs.values()]
        names = (name for name in reports[0] if all(is_number(each.get(name)) for each in reports))
        return {name: math.fsum(each[name] for each in reports) / len(reports) for name in names}

    @property
    def states(self) -> set[str]:
        """The states that its runs are in."""
        return {run.state for run in self.runs.values()}

    @property
    def has_succeeded(self) -> bool:
        """Whether all its runs have."""
        return self.states == {"succeeded"}

    @property
    def is_active(self) -> bool:
        """Whether one of its runs waits or is under way."""
        return any(run.active for run in self.runs.values())

    @property
    def is_pruned(self) -> bool:
        """Whether one of its runs has been told to stop for lagging behind."""
        return any(run.is_pruned for run in self.runs.values())


def trials_of(job: Job, runs: Iterable[Record]) -> list[Trial]:
    """Group the runs of a search, and before them those of the searches that it continues."""
    trials: dict[tuple[int, tuple[str, ...]], Trial] = {}
    listed, searched, runs_per_draw = job.listed, job.searched, job.grid_size // (job.samples or 1)
    for run in runs:
        number, study = (run.number - 1) // runs_per_draw, tuple(run.parameters[name] for name in listed)
        trial = trials.setdefault((number, study), Trial(study, number))
        trial.runs[run.number] = run
        if run.is_drawn:
            trial.draw = {name: run.parameters[name] for name in searched}
    return list(trials.values())


def best_trials(job: Job, objective: Objective, trials: Sequence[Trial]) -> tuple[BestTrial, ...]:
    """Return the best of each study. A trial counts only once all its seeds have succeeded."""
    best: dict[tuple[str, ...], BestTrial] = {}
    for trial in trials:
        if (score := (means := trial.means).get(objective.metric)) is None:
            continue
        so_far = best[trial.study].metrics[objective.metric] if trial.study in best else None
        if so_far is None or objective.best_of([so_far, score]) != so_far:
            first = next(iter(trial.runs.values()))
            parameters = {name: first.parameters[name] for name in (*job.listed, *job.ranges)}
            best[trial.study] = BestTrial(parameters, means, tuple(run.id for run in trial.runs.values()))
    return tuple(best.values())


def reason_to_skip(job: Job, runs: Sequence[Record]) -> LaunchError | None:
    """Say why a search cannot go on, if a run has succeeded and none has reported the objective."""
    assert job.objective
    name, done = job.objective.metric, next((run for run in runs if run.state == "succeeded"), None)
    if done is None or any(name in run.metrics for run in runs):
        return None
    if isinstance(job.metrics, dict) and name in job.metrics:
        problem = f"no line that {done.id} printed matches the pattern of the objective {name}, '{job.metrics[name]}'"
    else:
        problem = f"{done.id} did not report the objective {name}; it has {describe_names(done.metrics) or 'none'}"
    hint = f"Compare `metrics` with `launch logs {done.id}`, and correct it."
    return LaunchError(Exit.NO_RESULT, "skipped", problem, hint)
