"""Chooses the host of a new job."""

from collections.abc import Sequence

from launcher.api.finding import hosts_of
from launcher.backends.registry import get_machine
from launcher.chosen_host import ANY, choice, named_host
from launcher.errors import LaunchError, usage_error
from launcher.job import Job
from launcher.remote.calls import on, on_each, other_hosts, remote_callable
from launcher.runs.record import new_id
from launcher.runs.submission import Submission
from launcher.settings.load import load_settings
from launcher.timing import notices
from launcher.values import replace


def host_for(job: Job, after: Sequence[str] = (), skip_compat: bool = False) -> str:
    """Return the chosen host. For `any`, it is one where the job fits now, or else that with the shortest queue."""
    if choice() != ANY:
        return named_host() or ""
    if after and (host := hosts_of(after[:1])[0]):
        notices.warning("chose %s, which has the job %s", host, after[0])
        return host
    if not (hosts := other_hosts()):
        raise usage_error(
            "--host any chooses among your hosts, and you have none", "Set `hosts: [a, b]` in your settings."
        )
    run = next(job.runs())
    answers, errors = on_each(hosts, lambda host: on(host, _outlook, patience_s=0)(run, skip_compat), with_own=True)
    if not answers:
        lines = "\n".join(f"{error.message}. {error.hint}" for error in errors)
        raise LaunchError(errors[0].exit_code, "no_host", "no host can run the job", lines)
    host = min(answers, key=lambda each: (not answers[each][0], answers[each][1]))
    fits, waiting = answers[host]
    why = (
        "the job fits there now" if fits else f"the job fits nowhere now, and its queue is the shortest, with {waiting}"
    )
    notices.warning("%s", "\n  ".join([f"chose {host}: {why}", *(f"left out: {error}" for error in errors)]))
    return host


@remote_callable
def _outlook(job: Job, skip_compat: bool) -> tuple[bool, int]:
    """Return whether a job could start here now, and how many runs wait. Raise if it never could."""
    settings, machine = load_settings(), get_machine()
    # Its files are not here yet, and a host without GPUs is no place for a job that asks for them.
    job = replace(job, code=settings.state_dir, mounts=(), env_file=())
    submission = Submission(new_id(), job, settings, require_gpu=True, skip_compat=skip_compat)
    return machine.can_start(submission), sum(each.runs for each in machine.status(settings).queued)
