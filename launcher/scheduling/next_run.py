"""Chooses which of a job's queued runs goes next, what it asks for, and how long it may wait."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from launcher.errors import Exit, LaunchError
from launcher.placement import Demand
from launcher.placement.capacity import FILLS_A_CARD_PERCENT
from launcher.placement.estimates import MAX_OBSERVATIONS, Observation, Timing, estimate_busy
from launcher.runs.record import ATTEMPT_PHASES, Phase, Record
from launcher.units import format_duration
from launcher.values import replace

_REQUEST = attrgetter("gpus", "cpus", "ram_mib", "priority", "preemptible", "timeout")
_MORE_THAN_ANY_CARD_MIB = 2**30
_TIME_TO_SHOW_NEED_S = 30.0

_LEAST_ONCE_BEGUN_S = 3600.0
"""--wait is about the first start. Work that has begun is not given up so lightly."""


class LiveCompute(Struct, frozen=True):
    """What this supervisor has seen of its runs' compute, beyond what their records say."""

    working_percent: Mapping[str, int]
    """By run: how busy it has kept its card since its work there began."""
    is_unknown: bool
    """No run has shown anything yet."""
    is_obscured: bool = False
    """One is on a busy card, and it cannot be told whose work that is."""


class Turn(Struct, frozen=True):
    """The run that goes next, what it asks for, and how many like it would start now if there were room."""

    run: Record
    demand: Demand
    count: int
    avoids_own_runs: bool = False


class Deferred(Struct, frozen=True):
    """The next run must wait for the job's own runs, so its ticket only shows the backlog."""

    waiting_for: str | None = None
    """None if it is just that as many run as may."""
    is_brief: bool = False


FOR_A_MEASUREMENT = Deferred("one of its runs to show how much GPU memory they need", is_brief=True)


def first_in_line(runs: Iterable[Record]) -> list[Record]:
    """Return the queued run that is first, and then in order the others for which one ticket can stand too."""

    def rank(run: Record) -> tuple[int, bool, bool]:
        return -run.job.priority, run.job.preemptible, not (run.attempts or run.false_starts)

    queued = sorted((run for run in runs if run.phase is Phase.QUEUED), key=rank)
    first = _REQUEST(queued[0].job)
    return [run for run in queued if _REQUEST(run.job) == first]


def at_most(turn: Turn, side_by_side: int, runs: Iterable[Record]) -> Turn | Deferred:
    """Let no more than that many of the job's runs be under way."""
    room = side_by_side - sum(run.phase in ATTEMPT_PHASES for run in runs)
    return replace(turn, count=min(turn.count, room)) if room > 0 else Deferred()


def timings(runs: Iterable[Record], earlier: Sequence[Timing]) -> list[Timing]:
    """Return how long the job's latest runs took, and after them those of earlier jobs."""
    done = [run for run in runs if run.state == "succeeded"][-MAX_OBSERVATIONS:]
    own = (
        Timing(run.parameters, run.job.args, (run.finished_at or 0) - (run.started_at or 0) - run.suspended_seconds)
        for run in done
    )
    return [*own, *earlier][:MAX_OBSERVATIONS]


def observe(runs: Sequence[Record], live: LiveCompute) -> list[Observation]:
    """Return what a job's latest runs have shown."""
    started = [run for run in runs if run.attempts][-MAX_OBSERVATIONS:]
    has_ended = any(run.state == "succeeded" and run.gpu_busy_percent is not None for run in started)
    found = []
    for run in started:
        busy = run.gpu_busy_percent if run.state == "succeeded" else None
        if busy is None and not has_ended:  # A figure for a whole run is better: it counts the time spent loading.
            busy = live.working_percent.get(run.id)
        found.append(Observation(run.parameters, _memory_needed(run), busy))
    return found


def _memory_needed(run: Record) -> int | None:
    """A run that has not succeeded may not have reached its peak, so it counts only if a share was too small for it."""
    seen_mib = run.needed_gpu_memory_mib or run.peak_gpu_memory_mib
    if run.state == "succeeded":
        return seen_mib
    if run.retry_demand:
        return max(seen_mib or 0, run.retry_demand.share_mib or _MORE_THAN_ANY_CARD_MIB)
    return seen_mib if run.gpu_memory_mib and (seen_mib or 0) > run.gpu_memory_mib else None


def first_ready(
    queued: Iterable[Record], runs: Sequence[Record], earlier: Sequence[Observation], now: float
) -> Record | None:
    """Under `memory: auto`, return the first queued run that need not wait for another to measure for it.

    The first run with some value of a parameter may need far more than those before it. Others with that value wait
    until it has succeeded or has run for a while, so that they do not all start with too little.
    """
    measured = {item for each in earlier for item in each.parameters.items()}
    being_measured: set[tuple[str, str]] = set()
    for run in runs:
        is_under_way = run.phase in ATTEMPT_PHASES
        if run.state == "succeeded" or (is_under_way and now >= (run.started_at or now) + _TIME_TO_SHOW_NEED_S):
            measured.update(run.parameters.items())
        elif is_under_way:
            being_measured.update(run.parameters.items())
    being_measured -= measured
    return next((run for run in queued if run.attempts or being_measured.isdisjoint(run.parameters.items())), None)


def without_stacking(
    turn: Turn, runs: Iterable[Record], observations: Sequence[Observation], live: LiveCompute
) -> Turn | Deferred:
    """Leave out the cards on which a run with a share would only take turns with another of its sweep."""
    demand, under_way = turn.demand, [run for run in runs if run.phase in ATTEMPT_PHASES]
    if demand.busy_percent is None:
        taken = under_way if live.is_unknown and demand.share_mib else []
    elif demand.busy_percent >= FILLS_A_CARD_PERCENT:
        taken = [run for run in under_way if (estimate_busy(run.parameters, observations) or 0) >= FILLS_A_CARD_PERCENT]
    else:
        taken = []
    uuids = {gpu.uuid for run in taken for gpu in run.gpus}
    if (pool := tuple(uuid for uuid in demand.pool if uuid not in uuids)) == demand.pool:
        return turn
    if count := min(turn.count, len(pool) // demand.count):
        return Turn(turn.run, replace(demand, pool=pool), count, avoids_own_runs=True)
    if demand.busy_percent is None and not live.is_obscured:
        return Deferred("its first runs to show how busy they keep a GPU", is_brief=True)
    why = "theirs are busy" if demand.busy_percent is None else "each keeps a GPU busy"
    return Deferred(f"a GPU without another of its runs, since {why}; `parallel` would stack them")


class WaitLimit(Struct, frozen=True):
    """How long a job's runs may wait, and when that time is up."""

    seconds: float
    ends_at: float

    @property
    def waited(self) -> str:
        """The limit in words: `within 5m`, or `now`."""
        return f"within {format_duration(self.seconds)}" if self.seconds else "now"

    def error(self, waiting_for: str | None) -> LaunchError:
        """Build the error for a job that was not even in the queue when its time was up."""
        why = f"it waited for {waiting_for}" if waiting_for else "it had no supervisor"
        hint = "Launch it again, or allow more time with --wait."
        return LaunchError(Exit.BUSY, "busy", f"the job did not start {self.waited}: {why}", hint)


def wait_limit(root: Record, runs: Sequence[Record]) -> WaitLimit | None:
    """Return the limit that holds now. There is none while one of the job's runs is under way."""
    seconds = root.recovery.wait if root.recovery else None
    phases = set() if seconds is None else {run.phase for run in runs}
    if seconds is None or phases & set(ATTEMPT_PHASES) or not phases & {Phase.QUEUED, Phase.HELD}:
        return None
    if ends := [run.attempt_results[-1].finished_at for run in runs if run.attempt_results]:
        seconds = max(seconds, _LEAST_ONCE_BEGUN_S)
        return WaitLimit(seconds, max(ends) + seconds)
    queued_at = next((run.queued_at for run in runs if run.queued_at), None)
    return WaitLimit(seconds, queued_at + seconds) if queued_at else None
