"""Clears away what a finished job has left on the host."""

from asyncio import to_thread
from collections.abc import Container

from launcher.errors import LaunchError, logger, suppress_and_log
from launcher.plan.folders import release_mount_points
from launcher.runs.record import Record
from launcher.runtime.docker import Runtime
from launcher.runtime.oneshot import chown_outputs
from launcher.scheduling.allocator import Allocator
from launcher.supervisor.preparation import prepare_container_name
from launcher.supervisor.records import Records
from launcher.supervisor.tasks import log_failure
from launcher.supervisor.workspace import Workspace

_KEEP_SAVING_FOR_S = 15.0


async def return_files(records: Records, workspace: Workspace, allocator: Allocator) -> None:
    """Move what the runs have written to where it stays."""
    whole = records.whole
    try:
        if whole.job.user == "root" and whole.attempts:
            warning: str | None = "the files that the job wrote as root could not all be made yours"
            with suppress_and_log("give the job's files to its owner", LaunchError):
                warning = await to_thread(chown_outputs, allocator.runtime, whole, workspace.folder.state_dir)
            records.warn(whole.id, [warning] if warning else [])
        for run_id, warnings in (await to_thread(workspace.files.finish, whole.runs_or_self)).items():
            records.warn(run_id, warnings)
    except Exception as error:
        log_failure("move the job's files into the project", error)
        records.warn(whole.id, [f"some files may still be in {workspace.folder.path}*: {error}"])
    for run in () if whole.job.snapshot else whole.runs_or_self:
        records.update(run.id, code_dir=run.project_dir)
    records.note_files_back()


async def clean_up(records: Records, workspace: Workspace, allocator: Allocator, may_have_containers: bool) -> bool:
    """Leave the queue, save the results, and then remove the containers. Tell whether all of that worked.

    If not, the record keeps its `supervisor_pid`, so that a later command starts a supervisor to finish this.
    """
    root, runtime = records.root, allocator.runtime
    await to_thread(allocator.queue_dir.leave, root.id)
    if not await records.flush(_KEEP_SAVING_FOR_S):
        logger.warning("the results are not saved, so the containers stay: they hold the exit codes")
        return False
    await to_thread(allocator.queue_dir.withdraw_cancel, root.id)
    if may_have_containers and not await to_thread(_remove_containers, runtime, root, records):
        return False
    with suppress_and_log("remove the job's working files", OSError):
        await to_thread(workspace.files.remove_working_files, records.runs)
    if root.job.workspace_folder:
        with suppress_and_log("remove the job's mount points", LaunchError):
            await to_thread(lambda: release_mount_points(root.job, root.id, runtime.mounted_paths()))
    records.update(root.id, supervisor_pid=None, recovery=None)
    return await records.flush(_KEEP_SAVING_FOR_S)


def _remove_containers(runtime: Runtime, root: Record, run_ids: Container[str]) -> bool:
    with suppress_and_log("remove the job's containers", LaunchError):
        for left in runtime.containers(root.user):
            if left.id in run_ids or left.name == prepare_container_name(root.id):
                runtime.remove(left.container)
        return True
    return False
