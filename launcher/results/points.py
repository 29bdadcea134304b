"""Lists the points that jobs and sweeps were to run, and finds the run that counts for each."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from launcher.job import Job
from launcher.results.run_settings import Experiment, experiment_of
from launcher.runs.record import Record

_Key = tuple[Experiment, int]
"""A point's experiment, and how many points before it have the same, as with `seed: [0, 0]`."""


class Point(Struct):
    """One run that was asked for."""

    job: Job
    run: Record | None = None
    """The named job's own if that succeeded, else the first rerun that did, else the latest. None if there is none."""
    is_from_rerun: bool = False
    file: str | None = None
    """Of a run that wrote several files of metrics, the one that this point stands for."""

    @property
    def state(self) -> str:
        """The run's state, or `missing`."""
        return self.run.state if self.run else "missing"


def points_of(named: Sequence[Record], related: Sequence[Record], reruns: bool) -> list[Point]:
    """Return the points of the named jobs, sweeps and runs, none of them twice.

    `related` holds their submissions, oldest first. With `reruns`, it also holds the jobs that those are reruns of,
    with all their reruns, and these fill in each other's points.
    """

    def first_id(record: Record) -> str:
        return (reruns and record.rerun_of) or record.root

    families: dict[str, _Family] = defaultdict(_Family)
    for record in related:
        families[first_id(record)].add(record)
    # Where a job and its rerun are both named, equal code is one measurement, and other code another.
    points: dict[tuple[str, _Key, str | None], Point] = {}
    for record in named:
        family = families[first_id(record)]
        for key, job in family.jobs[family.whole(record)].items():
            point = _point(job, family.runs[key], record)
            identity = (first_id(record), key, point.run.code_hash if point.run else None)
            if identity not in points or _order(point) > _order(points[identity]):
                points[identity] = point
    return list(points.values())


class _Family:
    """A job or a sweep, and its reruns."""

    def __init__(self) -> None:
        self.jobs: dict[str, dict[_Key, Job]] = {}
        """The points that each job, sweep and run asked for, by its id."""
        self.runs: dict[_Key, list[Record]] = defaultdict(list)
        """Of each point, the oldest first."""
        self._submissions: list[str] = []
        self._runs_of: dict[str, Sequence[Record]] = {}
        self._duplicates_before: dict[str | None, int] = {}

    def add(self, record: Record) -> None:
        """Take in the next submission."""
        self._submissions.append(record.id)
        self.jobs[record.id] = {}
        single = (record.job, self._duplicates_before.get(record.rerun_of_run, 0), record)
        earlier = [run for each in record.continues for run in self._runs_of.get(each, ())]
        self._runs_of[record.id] = record.runs or ()
        for job, duplicates_before, run in _requested_points(record, earlier) if record.is_sweep else [single]:
            key = (experiment_of(job), duplicates_before)
            self.jobs[record.id][key] = job
            if run:
                self.jobs[run.id] = {key: job}
                self.runs[key].append(run)
                self._duplicates_before[run.id] = duplicates_before

    def whole(self, record: Record) -> str:
        """Return the id of the submission of which the record repeats only some points, or else its own."""
        if record.sweep or record.job.is_search:
            return record.id
        ours = self.jobs[record.id].keys()
        earliest = next(each for each in self._submissions if ours <= self.jobs[each].keys())
        return earliest if len(ours) < len(self.jobs[earliest]) else record.id


def _requested_points(sweep: Record, continued: Sequence[Record]) -> Iterator[tuple[Job, int, Record | None]]:
    """Yield each point's job, how many equal points come before it, and its run. A rerun may ask for only some."""
    runs = {run.number: run for run in sweep.runs or ()}
    asked: Iterable[tuple[int, Job]] = enumerate(sweep.job.runs(), 1)
    if sweep.job.is_search:  # It asks for the trials that have been drawn.
        asked = sorted({run.number: run.job for run in (*continued, *runs.values()) if run.is_drawn}.items())
    counts: Counter[tuple[str, ...]] = Counter()
    for number, job in asked:
        values = tuple(job.parameters.values())
        if number in runs or sweep.continues or not sweep.rerun_of:
            yield job, counts[values], runs[number] if number in runs and runs[number].is_drawn else None
        counts[values] += 1


def _point(job: Job, runs: Sequence[Record], named: Record) -> Point:
    """Choose among a point's runs, so that no later rerun changes a result that the named job has reported."""
    best = max(map(_rank, runs), default=None)
    equals = [run for run in runs if _rank(run) == best]
    if not equals:
        return Point(job)
    own = (run for run in equals if named.id in (run.id, run.root))
    run = next(own, equals[0]) if equals[0].state == "succeeded" else equals[-1]
    return Point(job, run, is_from_rerun=run is not runs[0] and named.id not in (run.id, run.root))


def _order(point: Point) -> tuple[tuple[bool, bool], float]:
    return (_rank(point.run), point.run.submitted_at) if point.run else ((False, False), 0)


def _rank(run: Record) -> tuple[bool, bool]:
    has_succeeded = run.state == "succeeded"
    return has_succeeded, has_succeeded and bool(run.metrics)
