"""Opens a shell with what a past run had: its image, code, variables and files."""

import os
from collections.abc import Sequence
from pathlib import Path

from launcher.api.handle import Handle
from launcher.api.rerun import stored_code, with_project
from launcher.api.sessions import shell_submission
from launcher.api.submit import Options, submit_to_backend
from launcher.backends.registry import get_machine
from launcher.errors import folder_error, usage_error
from launcher.host.files import remove_tree
from launcher.job import INPUT_DIR, OUTPUT_DIR, Gpus, Job, Mount
from launcher.job.command import fill
from launcher.job.definition import Option, Override
from launcher.job.load import with_overrides
from launcher.project.view import copy_or_link
from launcher.runs.files.job_files import insists_on_project
from launcher.runs.files.run_files import RunFiles
from launcher.runs.paths import RunFolder
from launcher.runs.record import EDITED, Record
from launcher.settings.load import load_settings
from launcher.values import replace


def shell_in(run: Record, overrides: Sequence[Override], terminal: int, idle: float | None, options: Options) -> Handle:
    """Submit a shell as that run was. It works on copies, so neither the project nor the run's output changes."""
    state_dir = load_settings().state_dir
    _check(run, options)
    plain_shell = f"launch shell {run.job.file}" if run.job.has_file else "launch shell"
    code = stored_code(run, f"`{plain_shell}` opens the code as it is now.")
    job = with_overrides(with_project(run), overrides) if overrides else with_project(run)
    keys = {each.key if isinstance(each, Option) else each.partition("=")[0].partition(".")[0] for each in overrides}
    chooses_image = not keys.isdisjoint({"image", "pip"})
    if run.image_digest and not chooses_image:
        job = replace(job, image=_image_of(run), build=None, pip=(), cpu_fallback=None)
        job = replace(job, gpus=Gpus(count=0)) if run.cpu_fallback else job

    original = Mount(run.output_dir, f"{INPUT_DIR}/{run.id}", read_only=True)
    job = replace(
        job,
        env={name: fill(value, {"job.id": run.id}) for name, value in job.env.items()},
        mounts=tuple(
            replace(m, read_only=True) if Path(m.target).is_relative_to(OUTPUT_DIR) else m for m in job.mounts
        ),
        inputs=(*job.inputs, original),
    )
    submission = shell_submission(job, terminal, idle, options)
    job = replace(submission.job, snapshot=True, in_place=False)
    warnings = (*submission.warnings, *_differences(run, job, chooses_image))
    submission = replace(submission, job=job, same_code=code, warnings=warnings)
    try:
        copy_or_link(Path(run.output_dir), submission.folder.output, original.target)
        RunFiles(run, RunFolder(state_dir, run.id)).copy_unmoved(submission.folder.output)
    except BaseException as error:
        remove_tree(submission.folder.path)
        if isinstance(error, OSError):
            raise folder_error(error) from None
        raise
    return submit_to_backend(submission)


def _check(run: Record, options: Options) -> None:
    if run.is_sweep:
        one = next((each for each in run.runs_or_self if each.state == "failed"), run.runs_or_self[0])
        raise usage_error(f"{run.name} ({run.id}) is a sweep", f"Name one of its runs: `launch shell {one.id}`.")
    if run.active:
        hint = f"`launch exec {run.id}` opens a shell in it while it runs."
        raise usage_error(f"{run.name} ({run.id}) is still {run.state}", hint)
    if options.get("output"):
        raise usage_error(f"the shell gets a copy of the output of {run.id}, in a new folder", "Drop --output.")


def _image_of(run: Record) -> str:
    """Return a name for the very image that a run had, or raise. A tag may have moved since."""
    machine = get_machine()
    if run.built_images:  # Their names follow from their contents.
        if machine.find_image(name := run.built_images[-1]):
            return name
    else:
        assert run.image_digest
        for name in (run.image, f"{run.image.partition('@')[0]}@{run.image_digest}", run.image_digest):
            if (found := machine.find_image(name)) and found.digest == run.image_digest:
                return name
    hint = f"`launch shell {run.id} --image {run.image}` uses what has that name today, and installs any `pip` anew."
    if run.job.build:
        hint = f"`launch rerun {run.id} --same-code -i --set command=sh` builds it anew."
    had = run.built_images[-1] if run.built_images else f"{run.image} ({run.image_digest})"
    raise usage_error(f"the image of {run.id} is no longer on this machine: {had}", hint)


def _differences(run: Record, job: Job, chooses_image: bool) -> list[str]:
    """Return a warning for each way in which the shell may differ from the run."""
    found = {
        f"{run.id} has no record of its image's digest, so this is today's {job.image}": (
            not run.image_digest and not chooses_image
        ),
        f"this is the code as {run.id} was submitted; the run may have read later edits": (
            (run.code_hash or "").endswith(EDITED)
        ),
        "the job reaches its code through `mounts`, so this is the project as it is now": insists_on_project(job),
        f"{run.job.code} no longer exists, so the project has only its code": not os.path.isdir(run.job.code),
    }
    return [warning for warning, holds in found.items() if holds]
