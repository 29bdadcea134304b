"""Freezes the code of a job that is being submitted."""

import os
from collections.abc import Mapping

from launcher.errors import LaunchError, folder_error, logger
from launcher.guard import GuardFolder
from launcher.project import git, storage
from launcher.project.activity import ProjectActivity, Written
from launcher.project.code import CodeStore, FrozenCode, freeze
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record, root_of
from launcher.runs.secrets import secret_values
from launcher.runs.submission import StoredCode, Submission, draft_record
from launcher.settings import Settings
from launcher.units import describe_names
from launcher.values import replace


def with_frozen_code(submission: Submission, secrets: Mapping[str, str]) -> Submission:
    """Freeze a new job's code. `secrets` are those that the environment lacks."""
    job, earlier = submission.job, submission.same_code
    status = git.sent_status(job.code) if job.origin else git.status(job.code)
    variables = {name: os.environ.get(name, "") for name in job.secrets} | dict(secrets)
    if job.env_file:
        from launcher.job.env_file import read_for_run

        variables |= read_for_run(job).values
    try:
        same_as = earlier.job_id if earlier else None
        code = freeze_job(draft_record(submission), submission.settings, status.ignored_folders, variables, same_as)
    except OSError as error:
        raise folder_error(error) from None
    revision = earlier or status
    warnings = (*submission.warnings, *filter(None, [status.problem]))
    if code and (unstored := code.left_out.keys() - code.job_files):
        why = "holds a secret or cannot be read, so it is not stored with the code, and runs read it as it is then"
        warnings += (f"{describe_names(unstored)} {why}",)
    stored = StoredCode(submission.id, revision.commit, revision.dirty, code.hash if code else None)
    return replace(submission, code=stored, warnings=warnings)


def freeze_job(
    record: Record, settings: Settings, ignored: frozenset[str], variables: Mapping[str, str], same_as: str | None
) -> FrozenCode | None:
    """Store a new job's code, or that of the job `same_as`. `variables` has the job's secrets, which are not stored."""
    job, folder, store = record.job, RunFolder(settings.state_dir, record.id), CodeStore(settings.state_dir)
    if job.session and not same_as:
        return None
    own_folders = (settings.state_dir, settings.data_dir)
    skipped = ignored | {os.path.relpath(each, job.code) for each in own_folders}
    with store.lock():
        if same_as:
            code = _stored_code(RunFolder(settings.state_dir, same_as), store)
        else:
            try:
                written = _written_by_runs(settings.state_dir, job.code)
                code = freeze(job.code, store, skipped, written, secret_values(job, variables))
            except LaunchError as error:
                if not job.in_place:
                    raise
                logger.warning("the job's code is not stored: %s", error)
                return None
        earlier = [*map(root_of, record.after), *([same_as] if same_as and record.resumes else [])]
        saved = (storage.load(RunFolder(settings.state_dir, other).frozen_code, FrozenCode) for other in earlier)
        follows = frozenset([record.id, *earlier]).union(*(each.follows for each in saved if each))
        folder.path.mkdir(parents=True, exist_ok=True)
        storage.save(folder.frozen_code, code := replace(code, follows=follows))
    return code


def has_stored_code(record: Record, state_dir: str) -> bool:
    """Tell whether a job's code can be run again as it was submitted."""
    folder = RunFolder(state_dir, record.root)
    return folder.frozen_code.exists() or (record.job.snapshot and folder.view.is_dir())


def _stored_code(folder: RunFolder, store: CodeStore) -> FrozenCode:
    """Return an earlier job's code. Format version 1 has it as a copy, and maybe a list of what was copied."""
    if code := storage.load(folder.frozen_code, FrozenCode):
        return code
    listing = folder.view.with_suffix(".files")
    names = os.fsdecode(listing.read_bytes()).split("\0") if listing.exists() else storage.files_in(folder.view)
    return store.freeze(str(folder.view), storage.statuses_of(folder.view, names), ())


def _written_by_runs(state_dir: str, project: str) -> dict[str, Written]:
    """Return what finished runs have written into the project, and what those that work there have so far."""
    activity = ProjectActivity(state_dir, project)
    written = dict(activity.written())
    for job_id in (job_id for job_id, presence in activity.jobs().items() if presence.in_place):
        folder = RunFolder(state_dir, job_id)
        code = storage.load(folder.frozen_code, FrozenCode)
        kept = code.lasting_files if code else ()
        for name, status in storage.statuses_of(project, GuardFolder(folder.guard).file_use().written).items():
            written[name] = Written(job_id, status.st_size, status.st_mtime_ns, name in kept)
    return written
