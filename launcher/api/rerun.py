"""Submits a recorded job again."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from launcher.api.handle import Handle, find_within
from launcher.api.results import objective_for, results_table
from launcher.api.sending import Shipment, accept
from launcher.api.submit import Options, start_on, submission_for, submit_to_backend
from launcher.errors import usage_error
from launcher.job import Job
from launcher.job.definition import Option, Override, is_seed
from launcher.job.load import with_overrides
from launcher.remote.calls import remote_callable
from launcher.results.run_settings import experiment_of, shown_settings
from launcher.runs.files.submitted import has_stored_code
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.runs.submission import StoredCode
from launcher.settings.load import load_settings
from launcher.values import replace

if TYPE_CHECKING:
    from typing_extensions import Unpack


def rerun(
    record: Record,
    *,
    resume: bool = False,
    failed: bool = False,
    overrides: Iterable[Override] = (),
    same_code: bool = False,
    best: bool = False,
    best_per: str | Sequence[str] = (),
    max: str | None = None,
    min: str | None = None,
    **options: "Unpack[Options]",
) -> Handle:
    """Submit the recorded job again, with the code as it is now, or with `same_code` as it was submitted.

    `resume` keeps the output folder. `failed` takes only those runs of a sweep that did not succeed. `overrides` are
    `KEY=VALUE` as for `--set`. It runs after the same jobs, unless `after` names others.

    `best` and `best_per` take only a sweep's best settings, by its objective or by `max` or `min`, and by the mean over
    seeds and whatever `overrides` gives other values. A search goes on from its trials so far with `failed`, `resume`
    or more `samples`.
    """
    _check_repeatable(record, has_terminal=options.get("terminal") is not None)
    if record.host:
        which = {"resume": resume, "failed": failed, "same_code": same_code, "best": best, "best_per": best_per}
        return _rerun_on(record.host, record, list(overrides), which | {"max": max, "min": min}, options)
    if resume and options.get("output"):
        raise usage_error("--resume keeps the output folder", "Drop --output or --resume.")
    if record.active and (resume or failed):
        raise usage_error(f"{record.id} is still {record.state}", f"Wait for it, or `launch cancel {record.id}`.")
    stored = stored_code(record, "Drop --same-code to run the code as it is now.") if same_code else None
    job = with_project(record) if stored else record.job
    job = with_overrides(job, overrides) if overrides else job
    if stored:
        job = replace(job, in_place=False)
    job = replace(job, objective=objective_for(max, min) or job.objective)
    notes: Sequence[str] = ()
    continues: tuple[str, ...] = ()
    if best or best_per:
        if failed or resume:
            raise usage_error("the best settings run afresh", "Drop --failed and --resume, or --best and --best-per.")
        job, numbers, notes = _best_points(record, job, best_per, max, min)
    elif _continues(record, job, failed or resume):
        numbers, continues = _numbers_without_result(record, job), (*record.continues, record.id)
    elif record.rerun_of and _redraws_winners(record.job, job):
        hint = "To add trials, give the id of the search itself, which `launch history` lists."
        raise usage_error(f"{record.id} only repeats the best of a search", hint)
    else:
        numbers = _run_numbers(record, job, failed, resume)
        if record.job.is_search and job.is_search and job.samples != record.job.samples:
            notes = [f"this is a new search: {record.id} goes on only with more samples and the same settings"]
    options["on"] = options.get("on") or record.backend
    options["output"] = options.get("output") or (record.output_dir if resume else None)
    submission = submission_for(job, options, recorded_after=record.requested_after or record.after)
    resumes = (*record.resumes, record.id) if resume else ()
    warnings = (*submission.warnings, *notes)
    submission = replace(
        submission, runs=numbers, same_code=stored, resumes=resumes, continues=continues, warnings=warnings
    )
    of_run = (record.id if record.sweep else record.rerun_of_run) if _same_points(job, record.job) else None
    return submit_to_backend(replace(submission, rerun_of=record.rerun_of or record.root, rerun_of_run=of_run))


def _rerun_on(
    host: str, record: Record, overrides: list[Override], which: Mapping[str, object], options: Options
) -> Handle:
    """The host applies the overrides, but only this machine has the values of any secrets that they name."""
    texts = (each for each in overrides if isinstance(each, str) and each.startswith("secrets="))
    named = (name for each in texts for name in re.findall(r"\w+", each.partition("=")[2]))
    job = replace(record.job, secrets=tuple(dict.fromkeys([*record.job.secrets, *named])))
    more = {"of": record.id, "overrides": overrides, **which}
    return start_on(host, job, options, _rerun_here, more, is_recorded=True, with_project=not which["same_code"])


@remote_callable
def _rerun_here(shipment: Shipment, options: dict[str, Any]) -> Record:
    record = find_within(options.pop("of")).record()
    options["overrides"] = [each if isinstance(each, str) else Option(*each) for each in options["overrides"]]
    return accept(shipment, lambda job: rerun(replace(record, job=job), **options))


def _check_repeatable(record: Record, has_terminal: bool) -> None:
    if not isinstance(record, Record):
        raise TypeError("rerun takes a Record, such as find(id).record()")
    if kind := record.job.session:
        raise usage_error(f"{record.id} was a {kind}", f"`launch {kind}` starts another.")
    if record.is_sweep and has_terminal:
        run = next((run for run in record.runs_or_self if run.state == "failed"), record.runs_or_self[0])
        raise usage_error("the runs of a sweep cannot share your terminal", f"Take one: `launch rerun {run.id} -i`.")
    if not record.is_sweep and not record.is_drawn:
        raise usage_error(f"{record.id} has no draw to repeat", f"`launch rerun {record.root} --failed` draws one.")


def _best_points(
    record: Record, job: Job, per: str | Sequence[str], max: str | None, min: str | None
) -> tuple[Job, tuple[int, ...], list[str]]:
    """Return a job and the points of its grid that have a sweep's best settings, and what is in doubt about those."""
    if not record.is_sweep or record.active:
        why = f"is still {record.state}" if record.is_sweep else "is not a sweep"
        raise usage_error(f"{record.id} {why}", "The best settings are chosen among the runs of a finished sweep.")
    before, notes = record.job, list[str]()
    # A parameter that is given other values now was not tuned.
    changed = [
        name
        for name, values in before.sweep.items()
        if job.ranges.get(name, job.sweep.get(name)) != before.ranges.get(name, values)
    ]
    seeds = [name for name in before.sweep if is_seed(name) or name in changed]
    tuned = [name for name in before.sweep if name not in seeds]
    if before.is_search:  # A seed that was drawn is a part of its trial.
        tuned += (name for name in before.ranges if is_seed(name) and name not in changed)
    is_as_reported = job.objective == before.objective and all(map(is_seed, changed))
    if record.best and is_as_reported and {*([per] if isinstance(per, str) else per)} == {*before.study_keys}:
        found = [trial.parameters for trial in record.best]
    else:
        if before.lists_commands:
            named = (name for each in shown_settings(list(before.runs())) for name in each if is_seed(name))
            seeds = list(dict.fromkeys([*seeds, *named]))
        table = results_table([record.id], mean_over=seeds, max=max, min=min, best=True, best_per=per)
        ids, notes = {each for row in table.rows for each in row.runs}, table.notes
        found = [each.run.parameters for each in table.points if each.run and each.run.id in ids]
    winners = dict.fromkeys(tuple(each[name] for name in tuned) for each in found)
    if before.is_search:
        job = _with_draws(job, [dict(zip(tuned, each, strict=True)) for each in winners])
    numbers = tuple(n for n, run in enumerate(job.runs(), 1) if tuple(map(run.parameters.get, tuned)) in winners)
    if not numbers or not job.sweep:
        raise usage_error(
            f"none of the best settings of {record.id} is left to run", f"`launch results {record.id}` shows them."
        )
    return job, numbers, notes


def _with_draws(job: Job, winners: Sequence[Mapping[str, str]]) -> Job:
    """Return a plain sweep whose only draws are those of a search's winners."""
    names = [name for name in job.ranges if name in winners[0]]
    draws = dict.fromkeys(tuple(each[name] for name in names) for each in winners)
    sweep = job.sweep | {name: tuple(islice(cycle(job.sweep[name]), len(draws))) for name in job.ranges}
    sweep |= dict(zip(names, zip(*draws, strict=True), strict=True))
    return replace(job, sweep=sweep, samples=len(draws) if job.ranges else None, search=None, prune=False)


def _continues(record: Record, job: Job, is_asked: bool) -> bool:
    """Tell whether a rerun goes on with a search: because that is asked for, or because it only adds samples."""
    before = record.job
    if not (record.is_sweep and before.is_search):
        return False
    ours, theirs = (
        (each.search, each.objective, each.metrics, each.ranges, experiment_of(next(each.runs())))
        for each in (job, before)
    )
    is_same = ours == theirs and job.is_search and _same_points(before, job, before.grid_size)
    if is_asked and not is_same:
        message = "a search goes on only with the same settings, and with no fewer samples"
        raise usage_error(message, "Drop --failed and --resume to begin a new one.")
    return is_same and (is_asked or job.grid_size > before.grid_size)


def _redraws_winners(before: Job, job: Job) -> bool:
    """Tell whether other `samples` have replaced draws that do not follow from their ranges."""
    names = (name for name, span in before.ranges.items() if job.ranges.get(name) == span)
    return any(
        ours != theirs for name in names for ours, theirs in zip(job.sweep[name], before.sweep[name], strict=False)
    )


def _numbers_without_result(search: Record, job: Job) -> tuple[int, ...]:
    """Return the points of the job's grid that a search and its forerunners have neither scored nor pruned."""
    assert job.objective
    if search.active:
        raise usage_error(f"{search.id} is still {search.state}", f"Wait for it, or `launch cancel {search.id}`.")
    runs = (*History(load_settings().state_dir).continued_runs(search), *search.runs_or_self)
    done = {run.number for run in runs if run.has_ended_well and (run.is_pruned or job.objective.metric in run.metrics)}
    if numbers := tuple(number for number in range(1, job.grid_size + 1) if number not in done):
        return numbers
    more = f"`launch rerun {search.id} --set samples={2 * (job.samples or 1)}` adds trials."
    raise usage_error(f"all trials of {search.id} are complete or pruned", more)


def _same_points(job: Job, other: Job, count: int | None = None) -> bool:
    """Tell whether two grids have the same points in the same order, or the same first so many."""
    ours, theirs = ([run.parameters for run in islice(each.runs(), count)] for each in (job, other))
    return ours == theirs


def _run_numbers(record: Record, job: Job, failed: bool, resume: bool) -> tuple[int, ...]:
    """Return the points of the job's grid to run, or none if it is to be a single job."""
    again = [run for run in record.runs_or_self if not failed or run.state != "succeeded"]
    if not again:
        raise usage_error(f"nothing in {record.id} failed", "Drop --failed to run it again.")
    if _same_points(job, record.job) and not job.is_search:
        return tuple(run.number for run in again) if record.runs else ()
    if not record.runs and job.grid_size <= 1:
        return ()
    if failed or resume:
        flag = "--failed" if failed else "--resume"
        raise usage_error(
            f"{flag} goes by the runs' numbers, which another sweep would mix up", f"Drop {flag}, or keep the sweep."
        )
    return tuple(range(1, job.grid_size + 1))


def with_project(record: Record) -> Job:
    """Return the job, and if its project is gone, give it an empty one: its code alone is stored."""
    if os.path.isdir(record.job.code):
        return record.job
    empty = RunFolder(load_settings().state_dir, record.root).path / "project"
    empty.mkdir(exist_ok=True)
    return replace(record.job, code=str(empty), snapshot=True)


def stored_code(record: Record, hint: str) -> StoredCode:
    """Return a job's code as it was submitted, or raise with that hint if it is not stored."""
    if has_stored_code(record, load_settings().state_dir):
        return StoredCode(record.root, record.git_commit, record.git_dirty)
    if record.git_commit:
        hint += f" It ran commit {record.git_commit}{', with changes' if record.git_dirty else ''}."
    raise usage_error(f"the code of {record.id} is not stored", hint)
