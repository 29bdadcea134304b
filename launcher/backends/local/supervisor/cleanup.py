"""Clears away what a finished job has left on the host."""

from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import log_failure
from launcher.backends.local.supervisor.preparation import prepare_container_name
from launcher.errors import LaunchError, logger, suppress_and_log
from launcher.runtime.oneshot import chown_outputs

_KEEP_SAVING_FOR_S = 15.0


def return_files(context: Context) -> None:
    """Move what the runs have written to where it stays. The loop runs meanwhile."""
    recorder, whole = context.recorder, context.recorder.whole
    results: list[dict[str, list[str]]] = []

    def work() -> dict[str, list[str]]:
        warning = None
        if whole.job.user == "root" and whole.attempts:
            warning = "the files that the job wrote as root could not all be made yours"
            with suppress_and_log("give the job's files to its owner", LaunchError):
                warning = chown_outputs(context.allocator.runtime, whole, context.workspace.folder.state_dir)
        found = context.workspace.files.finish(whole.runs_or_self)
        return found | {whole.id: [*found.get(whole.id, ()), *filter(None, [warning])]}

    def on_error(error: Exception) -> None:
        log_failure("move the job's files into the project", error)
        results.append({whole.id: [f"some files may still be in {context.workspace.folder.path}*: {error}"]})

    context.loop.run_in_thread(work, results.append, on_error)
    context.loop.run_until(lambda: bool(results))
    for run_id, warnings in results[0].items():
        recorder.warn(run_id, warnings)
    for run in () if whole.job.snapshot else whole.runs_or_self:
        recorder.update(run.id, code_dir=run.project_dir)
    recorder.note_files_back()


def clean_up(context: Context, may_have_containers: bool) -> bool:
    """Leave the queue, save the results, and then remove the containers. Tell whether all of that worked.

    If not, the record keeps its `supervisor_pid`, so that a later command starts a supervisor to finish this.
    """
    recorder, root = context.recorder, context.recorder.root
    context.allocator.queue_dir.leave(root.id)
    if not recorder.flush(_KEEP_SAVING_FOR_S):
        logger.warning("the results are not saved, so the containers stay: they hold the exit codes")
        return False
    context.allocator.queue_dir.withdraw_cancel(root.id)
    if may_have_containers and not _remove_containers(context):
        return False
    with suppress_and_log("remove the job's working files", OSError):
        context.workspace.files.remove_working_files(recorder.runs)
    if root.job.workspace_folder:
        from launcher.plan import mount_points

        with suppress_and_log("remove the job's mount points", LaunchError):
            mount_points.release(root.job, root.id, context.allocator.runtime.mounted_paths())
    recorder.update(root.id, supervisor_pid=None, recovery=None)
    return recorder.flush(_KEEP_SAVING_FOR_S)


def _remove_containers(context: Context) -> bool:
    runtime, root = context.allocator.runtime, context.recorder.root
    with suppress_and_log("remove the job's containers", LaunchError):
        for left in runtime.containers(root.user):
            if left.id in context.recorder or left.name == prepare_container_name(root.id):
                runtime.remove(left.container)
        return True
    return False
