"""Steers a search: draws each trial as it starts, prunes those that lag, and records the best so far."""

import asyncio
import math
import zlib
from asyncio import to_thread
from collections.abc import Sequence

from launcher.job import Objective
from launcher.runs import events as ev
from launcher.runs.record import Phase, Record, StopReason
from launcher.runs.submission import with_draw
from launcher.scheduling import trials
from launcher.scheduling.trials import Trial
from launcher.supervisor.records import Records
from launcher.supervisor.tasks import log_errors
from launcher.supervisor.workspace import Workspace

_RETRY_AFTER_S, _SHORTEST_PAUSE_S = 1.0, 0.1
_PAUSE_PER_AGE, _PAUSE_PER_CHECK = 0.02, 20
"""So a trial runs a fiftieth longer than it must, and the checks take a twentieth of a core at most."""
_OTHER_CODE = (
    "the code has changed, and the earlier trials still compete with the new ones. "
    "`launch rerun` with --same-code keeps the code, and without options it begins a new search"
)
_NO_CURVE = "no trial is pruned, since the objective is reported only once; report it at each epoch"


class Search:
    """All that it knows is in the records and the logs, so a successor goes on where it left off."""

    def __init__(self, records: Records, workspace: Workspace) -> None:
        self._records = records
        self._workspace = workspace
        self._curves: dict[str, Sequence[float]] = {}
        """Of the runs that have ended."""
        self._last_draw: tuple[object, dict[str, str]] = None, {}
        """With what it was drawn from. A run that waits asks again at every try."""

    @property
    def _objective(self) -> Objective:
        assert self._records.root.job.objective
        return self._records.root.job.objective

    def update(self) -> None:
        """Give all runs of a trial its draw, stop those of a pruned one, and record the best."""
        records = self._records
        if not (records.is_sweep and records.root.job.is_search):
            return
        if any(
            run.code_hash != records.root.code_hash and run.has_ended_well for run in self._workspace.continued_runs
        ):
            records.warn(records.id, [_OTHER_CODE])
        found = self._trials(records.runs)
        for trial in found:
            for run in (run for run in trial.runs.values() if run.id in records):
                if trial.draw and not run.is_drawn:
                    drawn = with_draw(run, trial.draw)
                    records.update(run.id, job=drawn.job, name=drawn.name, parameters=drawn.parameters)
                if run.active and not run.stopping and trial.is_pruned:
                    records.apply(run.id, ev.StopRequested(StopReason.PRUNED, records.now()))
        records.update(records.id, best=trials.best_trials(records.root.job, self._objective, found))

    async def save_draws(self, run_id: str) -> None:
        """Return once the draws are saved. A successor could not tell those of a container that has started."""
        records = self._records
        while records.root.job.search == "tpe" and not records[run_id].stopping and not await records.save():
            await asyncio.sleep(_RETRY_AFTER_S)

    def drawn(self, run: Record, runs: Sequence[Record]) -> Record:
        """In a thread: return a run with the draw that it would start with now."""
        from launcher.scheduling import study  # Only a search loads Optuna.

        job, found = self._records.root.job, self._trials(runs)
        own = next(trial for trial in found if run.number in trial.runs)
        outcomes = []
        for trial in (each for each in found if each.study == own.study):
            if trial.draw and trial.is_pruned:
                curve = self._curve(trial)
                outcomes.append(study.Outcome(trial.draw, pruned_at=(len(curve) - 1, curve[-1]) if curve else None))
            elif trial.draw and (trial.is_active or trial.states.isdisjoint({"cancelled", "skipped", "lost"})):
                outcomes.append(study.Outcome(trial.draw, trial.is_active, trial.means.get(self._objective.metric)))
        if self._last_draw[0] != (asked := (own.number, outcomes)):
            ranges, seed = {name: job.ranges[name] for name in job.searched}, f"{job.name} {own.number}".encode()
            self._last_draw = asked, study.next_draw(ranges, self._objective, outcomes, zlib.crc32(seed))
        return with_draw(run, self._last_draw[1])

    async def run(self) -> None:
        """Under `prune`, stop the trials that lag, for as long as the supervisor lives."""
        records = self._records
        while records.root.job.prune:
            await records.until(lambda: records.count(Phase.RUNNING))
            began, runs = records.now(), records.runs
            with log_errors("judge the trials"):
                for run in await to_thread(self._lagging, runs):
                    records.apply(run.id, ev.StopRequested(StopReason.PRUNED, records.now()))
                    self.update()
            if self._curves and not any(self._curves.values()):
                records.warn(records.id, [_NO_CURVE])
            await asyncio.sleep(max(_SHORTEST_PAUSE_S, _PAUSE_PER_CHECK * (records.now() - began)))
            age = min((began - (run.started_at or began) for run in runs if run.phase is Phase.RUNNING), default=0)
            await records.until(lambda: records.count(Phase.STARTING), _PAUSE_PER_AGE * age)

    def _trials(self, runs: Sequence[Record]) -> list[Trial]:
        return trials.trials_of(self._records.root.job, [*self._workspace.continued_runs, *runs])

    def _lagging(self, runs: Sequence[Record]) -> list[Record]:
        """In a thread: return a run of each trial that lags. A trial with a finished seed gets all the others."""
        from launcher.scheduling import study  # Only a search loads Optuna.

        found, lagging = self._trials(runs), []
        complete: dict[tuple[str, ...], list[Sequence[float]]] = {}
        for trial in found:
            if self._objective.metric in trial.means and (curve := self._curve(trial)):
                complete.setdefault(trial.study, []).append(curve)
        for trial in (each for each in found if each.study in complete and "succeeded" not in each.states):
            running = [run for run in trial.runs.values() if run.phase is Phase.RUNNING]
            if running and study.lags(self._curve(trial), complete[trial.study], self._objective):
                lagging.append(running[0])
        return lagging

    def _curve(self, trial: Trial) -> Sequence[float]:
        """Return the mean of its runs' curves, as far as all have come. One that has ended by itself stays level."""
        curves = [curve for run in trial.runs.values() if run.attempts and (curve := self._curve_of(run))]
        if len(curves) == 1:
            return curves[0]
        steps = (max if trial.has_succeeded else min)(map(len, curves), default=0)
        return [math.fsum(each[min(step, len(each) - 1)] for each in curves) / len(curves) for step in range(steps)]

    def _curve_of(self, run: Record) -> Sequence[float]:
        from launcher.scheduling import study  # Only a search loads Optuna.

        if (curve := self._curves.get(run.id)) is None:
            curve = study.curve_of(self._workspace.series(run), self._objective)
        if not run.active:
            self._curves[run.id] = curve
        return curve
