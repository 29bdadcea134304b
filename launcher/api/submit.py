"""Submits jobs."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import msgspec

from launcher.api.after import resolve
from launcher.api.choosing import host_for
from launcher.api.finding import remembered_host
from launcher.api.handle import Handle
from launcher.api.records import reconcile
from launcher.api.remote_handle import RemoteHandle
from launcher.api.sending import Shipment, accept, received, send
from launcher.backends.registry import get_backend
from launcher.chosen_host import is_elsewhere, use_host
from launcher.errors import Exit, LaunchError, folder_error, usage_error
from launcher.host.files import remove_tree
from launcher.job import Job
from launcher.job.load import check_again
from launcher.plan import with_defaults
from launcher.remote.calls import on, remote_callable
from launcher.runs import pending
from launcher.runs.files.submitted import with_frozen_code
from launcher.runs.outputs import check_output, with_inputs, writing_to
from launcher.runs.record import Record, StopReason, new_id, root_of
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission, draft_record
from launcher.settings.load import load_settings
from launcher.values import replace

if TYPE_CHECKING:
    from typing_extensions import Unpack

CI_WAIT = 3600.0


class Options(TypedDict, total=False):
    """The options of `submit`, `dry_run` and `rerun`."""

    wait: float | None
    """Seconds to wait for free GPUs; 0 for not at all. By default without limit, and under CI an hour."""
    after: Sequence[str]
    output: str | os.PathLike[str] | None
    require_gpu: bool
    skip_compat: bool
    on: Literal["docker", "slurm"] | None
    tied: bool
    """Stop the job when its handle, or the process that holds it, is gone."""
    terminal: int | None
    """A descriptor, above 2, of a terminal that the job takes over. The job is then tied, and has no retries."""
    host: str | None
    """The ssh host to send the job to, as with `use_host`."""
    id: str
    """Eight hexadecimal digits that no job has. By default they are random."""


def submit(job: Job, **options: "Unpack[Options]") -> Handle:
    """Submit a job, and return once it is accepted. It then goes on whatever becomes of this process."""
    with use_host(options.pop("host", None)):
        if not is_elsewhere():
            return submit_to_backend(submission_for(job, options))
        return start_on(host_for_job(job, options), job, options, _submit_here)


def dry_run(job: Job, **options: "Unpack[Options]") -> Preview:
    """Return what `submit` would ask of the engine or the cluster now."""
    with use_host(options.pop("host", None)):
        if is_elsewhere():
            host = host_for_job(job, options)
            return send(host, job, lambda sent: on(host, _dry_run_here)(sent, _for_host(options)))
        submission = submission_for(job, options)
        return get_backend(submission.backend).prepare(submission)


def host_for_job(job: Job, options: Options) -> str:
    """Return the other machine that a new job goes to."""
    _check_types(job, options)
    return host_for(job, options.get("after", ()), options.get("skip_compat", False))


def start_on(
    host: str,
    job: Job,
    options: Options,
    start: Callable[[Shipment, dict[str, Any]], Record],
    more: Mapping[str, object] = {},
    **how: bool,
) -> RemoteHandle:
    """Have a function start a job on another machine, with the options and `more`. `how` is for `send`."""
    chosen = {**_for_host(options), **more}
    return RemoteHandle(host, send(host, job, lambda sent: on(host, start)(sent, chosen | {"id": sent.id}), **how))


def _for_host(options: Options) -> dict[str, Any]:
    if options.get("tied") or options.get("terminal") is not None:
        raise usage_error("a job on another machine outlasts any link to it", "Drop `tied` and `terminal`.")
    wait = CI_WAIT if options.get("wait") is None and under_ci() else options.get("wait")
    return {**options, "wait": wait, "output": (output := options.get("output")) and os.fspath(output)}


@remote_callable
def _submit_here(shipment: Shipment, options: dict[str, Any]) -> Record:
    return accept(shipment, lambda job: submit(job, **options))


@remote_callable
def _dry_run_here(shipment: Shipment, options: dict[str, Any]) -> Preview:
    with received(shipment) as job:
        return dry_run(job, **options)


def under_ci() -> bool:
    """Tell whether the variable CI is set to something true."""
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def submission_for(
    job: Job, options: Options, secrets: Mapping[str, str] = {}, recorded_after: Sequence[str] = ()
) -> Submission:
    """Check a job and its options, and add the settings. `secrets` are those that the environment lacks.

    `recorded_after` are the jobs that a rerun's job ran after. The option `after` replaces them.
    """
    _check_types(job, options)
    settings = load_settings()
    job = with_defaults(job, settings)
    check_again(job)
    if unset := [name for name in job.secrets if name not in os.environ and name not in secrets]:
        message = (
            f"{job.source}: secrets: {', '.join(unset)} {'are' if unset[1:] else 'is'} not set in your environment"
        )
        raise LaunchError(Exit.JOB_FILE, "secret_unset", message, f"Export {', '.join(unset)} first.")
    wait = options.get("wait")
    if wait is None and under_ci():
        wait = CI_WAIT
    output = options.get("output")
    backend = options.get("on") or settings.backend
    if (terminal := options.get("terminal")) is not None:
        job = _for_terminal(job, backend)
    history = History(settings.state_dir)
    for other in options.get("after", ()):
        if (host := remembered_host(other)) and not history.count_records(root_of(other)):
            raise usage_error(f"--after {other} names a job on {host}", f"Add --host {host} to run this one there too.")
    if named := [_on_backend(history.find(other), backend) for other in options.get("after", ())]:
        job = replace(job, inputs=())
    else:
        named = [history.get(other, with_runs=False) for other in recorded_after if history.count_records(other)]
    earlier = [resolve(other, history) for other in named]
    awaited = [
        other for each in earlier for other in each.awaited if other.backend == backend or other.state != "succeeded"
    ]
    job, warnings = with_inputs(get_backend(backend).with_time_limit(job, settings), earlier)
    return Submission(
        id=options.get("id") or new_id(),
        job=job,
        settings=settings,
        backend=backend,
        runs=tuple(range(1, job.grid_size + 1)) if terminal is None else (),
        wait=None if wait == math.inf else wait,
        after=tuple(_on_backend(other, backend).id for other in awaited),
        requested_after=tuple(other.id for other in named),
        output=os.path.realpath(os.path.expanduser(output)) if output else None,
        require_gpu=options.get("require_gpu", False),
        skip_compat=options.get("skip_compat", False),
        tied=options.get("tied", False) or terminal is not None,
        terminal=terminal,
        warnings=tuple(warnings),
    )


def _for_terminal(job: Job, on: str) -> Job:
    """Return the job as it runs with a terminal, or raise if it cannot. Whoever quits a debugger wants no retry."""
    if on != "docker":
        hint = "Add --on docker to run it on this machine, or use Slurm's own `srun --pty`."
        raise usage_error("a job on Slurm cannot have your terminal", hint)
    if job.grid_size > 1:
        hint = (
            "Give each parameter one value, as with --set 'sweep.NAME=[VALUE]', "
            "or take one run of an earlier sweep: `launch rerun ID-1 -i`."
        )
        raise usage_error(f"the {job.grid_size} runs of a sweep cannot share your terminal", hint)
    return replace(job, retries=0, preemptible=False)


def _on_backend(other: Record, on: str) -> Record:
    """Return a job of `--after`, or raise if it runs elsewhere."""
    if other.backend != on:
        message = f"--after {other.id} names a job that does not run on {on}"
        raise usage_error(message, f"Use `launch wait {other.id} && launch …`.")
    return other


def submit_to_backend(submission: Submission, secrets: Mapping[str, str] = {}) -> Handle:
    """Hand a submission to its back end, and return the handle."""
    settings, backend = submission.settings, get_backend(submission.backend)
    history = History(settings.state_dir)
    if submission.job.pip:
        from launcher.job.requirements import split_credentials  # Only jobs with `pip` need its parser.

        lines, credentials = split_credentials(submission.job.pip)  # No record may hold them.
        submission, secrets = (
            replace(submission, job=replace(submission.job, pip=lines)),
            {**secrets, **credentials},
        )
    with _begin(submission):
        try:
            watch = backend.submit(with_frozen_code(submission, secrets), secrets)
        except BaseException:
            if not submission.folder.lock.exists():  # No supervisor has taken the job on.
                remove_tree(submission.folder.path)
            raise
    try:
        return Handle(history.get(submission.id, with_runs=False), settings, watch)
    except BaseException as cause:  # The caller gets no handle, so no job may be left.
        reason = StopReason.INTERRUPTED if isinstance(cause, KeyboardInterrupt) else StopReason.CANCELLED
        backend.cancel(draft_record(submission), settings, reason)
        raise


def _begin(submission: Submission) -> ExitStack:
    """Refuse a job whose output folder is in use. Until the result is closed, others see the job as being submitted."""
    state_dir, draft, stack = submission.settings.state_dir, draft_record(submission), ExitStack()
    if submission.output:
        # They may have ended unseen. Outside the lock, since `notify` may call `launch`.
        history = History(state_dir)
        for other in writing_to(draft, history.unfinished(), history):
            reconcile(other.id, submission.settings)
    try:
        with pending.lock(state_dir):
            if submission.output:
                check_output(draft, state_dir)
            stack.enter_context(pending.submitting(state_dir, draft))
    except OSError as error:
        raise folder_error(error) from None
    return stack


def _check_types(job: Job, options: Options) -> None:
    """Catch the mistakes of callers without a type checker, which would be ignored or reach the supervisor."""
    wait, after = options.get("wait"), options.get("after", ())
    is_ids = isinstance(after, list | tuple | set) and all(isinstance(each, str) for each in after)
    faults = [
        not isinstance(job, Job) and "a job must come from launcher.load",
        *(f"there is no option {name}" for name in options if name not in Options.__annotations__),
        (isinstance(wait, bool) or not isinstance(wait, int | float | None)) and "wait is a number of seconds",
        not is_ids and "after is a list of ids",
        options.get("on") not in (None, "docker", "slurm") and "on is docker or slurm",
    ]
    if fault := next(filter(None, faults), None):
        raise TypeError(fault)
    try:
        msgspec.convert(msgspec.to_builtins(job), Job)
    except msgspec.ValidationError as error:
        raise TypeError(f"the job is not as launcher.load gives it: {error}; load's overrides change keys") from None
