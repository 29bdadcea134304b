"""Asks Optuna for the next draw, and whether a trial lags. Each call makes its study anew, so nothing is stored."""

import math
import statistics
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import optuna
from msgspec import Struct
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from launcher.job import Objective
from launcher.job.definition import Range
from launcher.job.sweep import as_text
from launcher.results.curves import series_by_metric
from launcher.results.series import Segment

Curve = Sequence[float]
"""For each step, the best value of the objective up to there."""

_TRIES_FOR_A_NEW_DRAW = 100
_WARM_UP = 0.1
"""The part of a usual run in which none is pruned."""

optuna.logging.set_verbosity(optuna.logging.WARNING)


class Outcome(Struct, frozen=True):
    """What has become of an earlier draw. With neither a score nor a curve, it has failed."""

    draw: dict[str, str]
    is_running: bool = False
    score: float | None = None
    pruned_at: tuple[int, float] | None = None
    """Its last step, and its best value."""


def next_draw(
    ranges: Mapping[str, Range], objective: Objective, outcomes: Sequence[Outcome], seed: int
) -> dict[str, str]:
    """Return the values that TPE would try next. Where it repeats a draw, as among few choices, take a random one."""
    space = {name: _distribution(span) for name, span in ranges.items()}
    study = _new_study(objective, optuna.samplers.TPESampler(seed=seed))
    for each in outcomes:
        # TPE ignores a trial that has failed, and would try its like again. A pruned one without steps counts as worst.
        state = TrialState.PRUNED if each.score is None else TrialState.COMPLETE
        trial = create_trial(
            state=TrialState.RUNNING if each.is_running else state,
            value=each.score,
            params={name: _value(each.draw[name], span) for name, span in ranges.items()},
            distributions=space,
            intermediate_values=dict([each.pruned_at] if each.pruned_at else []),
        )
        study.add_trial(trial)
    tried, at_random = [each.draw for each in outcomes], optuna.samplers.RandomSampler(seed)
    for _ in range(_TRIES_FOR_A_NEW_DRAW):
        draw = {name: as_text(value, ranges[name]) for name, value in study.ask(space).params.items()}
        if draw not in tried:
            break
        study.sampler = at_random
    return draw


def curve_of(series: Iterable[Segment], objective: Objective) -> Curve:
    """Return the curve of a run's first repetition. It is empty until the objective has been reported twice."""
    values = next((each for name, _, each in series_by_metric(series, None) if name == objective.metric), {})

    def better(so_far: float, value: float) -> float:
        return value if math.isnan(so_far) else objective.best_of([so_far, value])  # A later NaN never wins.

    return array("d", accumulate(values.values(), better))


def lags(curve: Curve, complete: Sequence[Curve], objective: Objective) -> bool:
    """Tell whether a trial is behind the median of the complete ones at its step. One that ended sooner stays level."""
    if not curve or not complete:
        return False
    step, study = len(curve) - 1, _new_study(objective)
    study.add_trials(
        create_trial(value=each[-1], intermediate_values={step: each[min(step, len(each) - 1)]}) for each in complete
    )
    warm_up = max(round(_WARM_UP * statistics.median(map(len, complete))), 1)
    trial = create_trial(state=TrialState.RUNNING, intermediate_values={step: curve[-1]})
    return optuna.pruners.MedianPruner(n_warmup_steps=warm_up).prune(study, trial)


def _new_study(objective: Objective, sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    return optuna.create_study(direction="maximize" if objective.direction == "max" else "minimize", sampler=sampler)


def _distribution(span: Range) -> BaseDistribution:
    if span.values:
        return CategoricalDistribution(range(len(span.values)))
    if span.integer:
        return IntDistribution(int(span.min), int(span.max), log=span.log)
    return FloatDistribution(span.min, span.max, log=span.log)


def _value(text: str, span: Range) -> float:
    """Rounding to `q` may have taken a value out of its range."""
    if span.values:
        return span.values.index(text)
    return int(text) if span.integer else min(max(float(text), span.min), span.max)
