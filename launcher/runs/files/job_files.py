"""Decides where each of a job's runs works, and brings the results back into the project at the end."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from launcher.errors import logger, suppress_and_log
from launcher.guard.container.reporting import READ_ONLY_PROJECT_DIR
from launcher.guard.folder import FileUse
from launcher.host.files import remove_tree
from launcher.job import PROJECT_DIR, Gpus, Job
from launcher.job.command import run_as_shell_line
from launcher.job.shell import is_compound
from launcher.plan import Plan
from launcher.plan.folders import create_mount_points, create_sources
from launcher.project import rules, storage
from launcher.project.activity import ProjectActivity, Written
from launcher.project.code import CodeStore, Comparison, FrozenCode, compare, edits, edits_of_unstored
from launcher.project.merge import Action, Merge, Outcome, Source, forget_steps
from launcher.project.rules import FolderKind
from launcher.project.scan import find_code, shared_folders
from launcher.project.view import Contents, View, can_overlay, mount_table
from launcher.runs.files import provenance
from launcher.runs.files.run_files import RunFiles, in_project
from launcher.runs.paths import RunFolder
from launcher.runs.record import EDITED, Record
from launcher.units import describe_names
from launcher.values import replace

CODE_EDITED = "the run may have read an edit of its code, so its code hash is marked as edited"

_WHY_KEPT: dict[Action | str, str] = {
    Action.KEEP_SEVERAL: "several runs wrote",
    Action.KEEP_CHANGED: "somebody else has changed",
    Action.KEEP_RESUMED: "the job went on with its own",
}

_Owners = dict[str, tuple[dict[str, str], Written]]
"""By file: the parameters of the run that wrote it, and how it left it."""


class JobFiles:
    """The files of one job or sweep. All that it knows is on disk, so any process can go on. The methods block."""

    def __init__(self, root: Record, state_dir: str) -> None:
        self._root = root
        self._state_dir = state_dir
        self._folder = RunFolder(state_dir, root.id)
        self._project = root.job.code
        self._store = CodeStore(state_dir)
        self._activity = ProjectActivity(state_dir, root.job.code)
        self._compared: dict[str, Comparison] = {}
        """By run, between `place` and `fill`."""

    def code_files(self) -> Collection[str]:
        """Return the paths of the frozen code's files, from the top of the project."""
        return self._code.files if self._code else ()

    def place(self, run: Record, plan: Plan, image_env: Mapping[str, str], may_overlay: bool) -> Plan:
        """Decide where an attempt works, and return the plan for that. `fill` must follow before its start."""
        files = self._files(run)
        create_sources(plan)
        plan = files.with_home_and_guard(plan, image_env)
        if self._code is None:
            return plan
        if insists_on_project(run.job):
            self._activity.enter(self._root.id, wants_place=True, insists=True)
            return plan
        now = compare(self._project, self._code, self._activity.written())
        now = replace(now, added=[*now.added, *self._files_of_other_runs(run)])
        needs_view = run.sweep or run.job.snapshot or run.job.origin or files.view.exists() or files.resumes_view
        if self._activity.enter(self._root.id, wants_place=not (needs_view or now.changed or now.added)).in_place:
            return plan
        self._compared[run.id] = now
        return self._with_view(files, plan, now, may_overlay)

    def fill(self, run: Record, plan: Plan) -> None:
        """Give the attempt's view its files, if it has one, and make the plan's mount points."""
        if now := self._compared.pop(run.id, None):
            self._fill(self._files(run), plan, now)
        create_mount_points(plan)

    def end_attempt(self, run: Record) -> str | None:
        """Note what an attempt has written, and tidy its folders. Return the hash of the code that it ran."""
        files = self._files(run)
        use = files.guard.file_use()
        files.remove_caches()
        files.remove_dataset_links(use.links)
        with suppress_and_log("note the run's event files", OSError):
            files.note_event_files()
        if self._code is None:
            return run.code_hash
        edited = edits_of_unstored(self._project, self._code)
        if files.view.exists():
            overwritten = self._shell_files(run.job, rules.overwritten_by_shell)
            files.view.note_appended(use.appended, use.overwritten | overwritten)
            files.view.strip(READ_ONLY_PROJECT_DIR, keep=self._code.files if run.job.snapshot else ())
        else:
            edited |= self._edits_seen_in_place(run.job, self._code, use)
        if edited:
            logger.info("edited before %s ended: %s", run.id, describe_names(edited))
        code_hash = self._code.hash + EDITED if edited else run.code_hash
        with suppress_and_log(f"write {provenance.NAME}", OSError):
            provenance.write(replace(run, code_hash=code_hash), files.guard.packages())
        return code_hash

    def finish(self, runs: Iterable[Record]) -> dict[str, list[str]]:
        """Move what the runs have written to where it stays. Return, by run, what the user must know."""
        runs, warnings = list(runs), defaultdict[str, list[str]](list)
        files = {run.id: self._files(run) for run in runs}
        for run in (run for run in runs if files[run.id].guard.path.exists()):
            try:
                if files[run.id].view.exists() or run.state == "lost":
                    self.end_attempt(run)
                if names := files[run.id].keep_home():
                    warnings[run.id].append(f"~/{describe_names(names)} is kept under home/ in the output folder")
            except OSError as error:
                warnings[run.id].append(f"some files are still in {self._run_folder(run).path}: {error.strerror}")
        views = {run_id: each for run_id, each in files.items() if each.view.exists()}
        if self._root.job.snapshot:
            self._keep_for_resume(views.values())
        elif views:
            for each in views.values() if self._root.job.origin else ():
                each.copy_for_sender()
            outcome = self._merge(views, self._folder)
            with suppress_and_log("note whose each file is", OSError):
                self._note_owners(runs, outcome.moved)
            for run_id, found in _describe(outcome, views).items():
                warnings[run_id] += found
        self._note_written(_new_code_in(self._root.output_dir, self._project, self._root.submitted_at))
        for name in self._activity.leave(self._root.id):
            for run in (run for run in runs if run.state == "failed" and run.id in views):
                warnings[run.id].append(f"the run found an empty folder {name}/, which was made for the runs to share")
        return warnings

    def remove_working_files(self, runs: Iterable[Record]) -> None:
        """Remove the guards' folders and the empty views, once the records are saved: a successor would need them."""
        for files in map(self._files, runs):
            files.guard.remove()
            if files.view.exists():
                files.view.remove()
        forget_steps(self._folder.merge_steps)
        self._activity.leave(self._root.id)  # Also where `finish` has failed.

    @contextmanager
    def step(self, plan: Plan, image_env: Mapping[str, str]) -> Iterator[Plan]:
        """Set up the job's `prepare` step: in the project, or in a view if the code has changed."""
        folder = self._folder.step("prepare")
        files = RunFiles(replace(self._root, rerun_of=None), folder)
        plan = replace(plan, job=replace(plan.job, gpus=Gpus(count=0)))
        remove_tree(folder.path)
        create_sources(plan)
        plan = files.with_home_and_guard(plan, image_env)
        if now := self._changed_code():
            self._activity.enter(self._root.id, wants_place=False)
            self._fill(files, plan := self._with_view(files, plan, now, may_overlay=False), now)
        create_mount_points(plan)
        try:
            yield plan
        finally:
            files.remove_dataset_links(files.guard.file_use().links)
            if now:
                files.view.strip(READ_ONLY_PROJECT_DIR)
                self._merge({self._root.id: files}, folder)
            elif self._code:
                self._note_written(files.guard.file_use().written)
            remove_tree(folder.path)

    @contextmanager
    def code_folder(self) -> Iterator[str]:
        """Provide a folder to read the submitted code from: the project, unless that has changed."""
        if not (now := self._changed_code()):
            yield self._root.project_dir
            return
        folder = self._folder.step("build")
        remove_tree(folder.path)
        view = View(folder.view, self._project)
        view.create()
        view.fill(Contents(now.files, now.added, never_copied=self._secret_files), self._store, self._project)
        try:
            yield str(view.folder)
        finally:
            remove_tree(folder.path)

    def _changed_code(self) -> Comparison | None:
        if self._code is None or insists_on_project(self._root.job):
            return None
        now = compare(self._project, self._code, self._activity.written())
        return now if now.changed or now.added else None

    def _with_view(self, files: RunFiles, plan: Plan, now: Comparison, may_overlay: bool) -> Plan:
        project, mounts = os.path.realpath(self._project), mount_table()
        for name in self._dataset_folders_named:
            if not os.path.lexists(f"{project}/{name}") and f"{PROJECT_DIR}/{name}" not in plan.job.data_at:
                with suppress_and_log(f"make the folder {name}", OSError):
                    self._activity.make_folder(name)
        view = os.path.realpath(files.view.folder)
        has_overlay = may_overlay and can_overlay(project, view, mounts, os.uname().release)
        return files.with_view(plan, shared_folders(project, [*now.files, *now.added], mounts), has_overlay)

    def _fill(self, files: RunFiles, plan: Plan, now: Comparison) -> None:
        if files.resumes_view:
            files.view.resume(files.kept)
        covered = in_project([*(mount.target for mount in plan.mounts), *plan.job.tmpfs])
        appended = self._shell_files(plan.job, rules.appended_by_shell)
        contents = Contents(now.files, now.added, covered, self._secret_files, appended)
        files.view.fill(contents, self._store, None if plan.overlay else READ_ONLY_PROJECT_DIR)

    def _merge(self, views: Mapping[str, RunFiles], folder: RunFolder) -> Outcome:
        sources = {run_id: Source(files.view, files.kept) for run_id, files in views.items()}
        with self._activity.lock("results"):
            jobs, merge = self._activity.jobs(), Merge(self._project, sources, folder.merge_steps)
            own = jobs.pop(self._root.id, None)
            outcome = merge.run(own.since_ns if own else 0, leave_copies=any(each.in_place for each in jobs.values()))
            self._note_written(outcome.moved)
        return outcome

    def _keep_for_resume(self, views: Iterable[RunFiles]) -> None:
        """Give what the runs wrote a second name in their output folders. The views stay, with their code."""
        for files in views:
            with suppress_and_log("link a run's files into its output folder", OSError):
                for name in files.view.written():
                    storage.link(files.view.folder / name, files.kept / name)

    def _edits_seen_in_place(self, job: Job, code: FrozenCode, use: FileUse) -> set[str]:
        """Note what an attempt has written into the project, and return the edits that it may have read."""
        presence = self._activity.jobs().get(self._root.id)
        patterns = self._shell_files(job, rules.written_by_shell)
        named = use.written.union(*(glob.glob(each, root_dir=self._project) for each in patterns))
        statuses = storage.statuses_of(self._project, named).items()
        written = {name for name, each in statuses if presence and each.st_ctime_ns > presence.since_ns}
        self._note_written(written)
        edited = edits(self._project, code, self._activity.written()) - written
        is_one_python = use.is_reported and not (isinstance(job.command, str) and is_compound(job.command))
        if is_one_python and not insists_on_project(job):
            return {name for name in edited if name in use.read or name.endswith(".sh")}
        return edited

    def _note_written(self, names: Iterable[str]) -> None:
        """Keep what a run wrote from being frozen as the next job's code."""
        like_code = [name for name in names if rules.is_code(os.path.basename(name), FolderKind.CODE)]
        if like_code and self._code:
            with suppress_and_log("note which files the job has written", OSError):
                self._activity.note_written(self._root.id, like_code, self._code.lasting_files)

    def _note_owners(self, runs: Sequence[Record], moved: Mapping[str, Sequence[str]]) -> None:
        """If some of a sweep's runs have not succeeded, note whose each file is that has moved into the project.

        An unfinished run may just not have come so far as to write that file too, and must not find it in a rerun.
        """
        if self._root.job.sweep and any(run.state != "succeeded" for run in runs) and self._owners_file.parent.exists():
            owners, parameters = storage.load(self._owners_file, _Owners) or {}, {r.id: r.parameters for r in runs}
            for name, status in storage.statuses_of(self._project, moved).items():
                writer, *others = moved[name]
                if not others and not name.endswith(rules.LINE_SUFFIXES):
                    owners[name] = parameters[writer], Written(writer, status.st_size, status.st_mtime_ns)
            storage.save(self._owners_file, owners)

    def _files_of_other_runs(self, run: Record) -> list[str]:
        """Return the project's files that a rerun must not see."""
        owners = (run.rerun_of and storage.load(self._owners_file, _Owners)) or {}
        others = ((name, written) for name, (parameters, written) in owners.items() if parameters != run.parameters)
        return [name for name, written in others if written.holds_for(storage.status_of(Path(self._project, name)))]

    def _shell_files(self, job: Job, find: Callable[[str, str], set[str]]) -> set[str]:
        """Return the project's files that `find` sees in a run's command, and in the shell scripts that this names."""
        line = _command_line(job)
        scripts = (name for name in self.code_files() if name.endswith(".sh") and os.path.basename(name) in line)
        return in_project(find("\n".join([line, *map(self._text_of, scripts)]), job.workdir))

    def _text_of(self, name: str) -> str:
        assert self._code
        return os.fsdecode(self._store.read(self._code.files[name]))

    def _files(self, run: Record) -> RunFiles:
        return RunFiles(run, self._run_folder(run))

    def _run_folder(self, run: Record) -> RunFolder:
        return RunFolder(self._state_dir, run.id)

    @cached_property
    def _code(self) -> FrozenCode | None:
        """None for a shell, a notebook, and a job that was recorded without frozen code."""
        return storage.load(self._folder.frozen_code, FrozenCode)

    @cached_property
    def _dataset_folders_named(self) -> set[str]:
        """The dataset folders that the job's command or code names, and would not mind finding empty."""
        texts = [_command_line(self._root.job), *map(self._text_of, self.code_files())]
        named = {name for text in texts for name in rules.dataset_folders_named(text)}
        return {name for name in named if not any(rules.asks_whether_it_exists(text, name) for text in texts)}

    @property
    def _owners_file(self) -> Path:
        return RunFolder(self._state_dir, self._root.rerun_of or self._root.id).owners

    @property
    def _secret_files(self) -> set[str]:
        env_files = {os.path.relpath(file.path, self._project) for file in self._root.job.env_file}
        return env_files.union(self._code.left_out if self._code else ())


def where_files_are(run: Record, plan: Plan) -> tuple[str, str | None]:
    """Return the folder that an attempt has as its project, and what to tell the user if that is a view."""
    folder = next(mount.source for mount in plan.mounts if mount.target == PROJECT_DIR)
    if folder == run.project_dir or insists_on_project(run.job):
        return run.project_dir, None
    if run.job.origin:  # Its owner is on another machine, and will fetch the files.
        return folder, None
    then = (
        "stays there" if run.job.snapshot else f"moves into the project when the {'sweep' if run.sweep else 'job'} ends"
    )
    return folder, f"what it writes beside its code is in {folder}, and {then}"


def _command_line(job: Job) -> str:
    if isinstance(job.command, tuple):
        return " ".join([*job.command, *job.args])
    return run_as_shell_line(job, job.parameters)


def insists_on_project(job: Job) -> bool:
    """Tell whether a job has `snapshot: false`, or reaches its code through one of its `mounts`."""
    workdir = Path(job.workdir)
    around = [
        each for each in job.mounts if workdir.is_relative_to(each.target) and not workdir.is_relative_to(PROJECT_DIR)
    ]
    is_replaced = any(mount.target == PROJECT_DIR for mount in job.mounts)
    return job.in_place or is_replaced or any(Path(job.code).is_relative_to(mount.source) for mount in around)


def _new_code_in(output_dir: str, project: str, since: float) -> list[str]:
    """Return what is new and named like code in an output folder that lies in the project."""
    if not output_dir.startswith(f"{project}/"):
        return []
    new = (
        name
        for name, status in find_code(output_dir, ()).items()
        if status.st_ctime > since and not rules.is_source(name)
    )
    return [f"{os.path.relpath(output_dir, project)}/{name}" for name in new]


def _describe(outcome: Outcome, views: Mapping[str, RunFiles]) -> dict[str, list[str]]:
    """Word, by run, why some files have not moved. All runs get the same words, so that a sweep has them once."""
    found = defaultdict[str, list[str]](list)
    for reason, by_run in outcome.kept.items():
        names = describe_names({name for each in by_run.values() for name in each})
        why = (
            f"{_WHY_KEPT[reason]} {names}"
            if reason in _WHY_KEPT
            else f"cannot move {names} into the project ({reason})"
        )
        for run_id in by_run:
            found[run_id].append(f"{why}, so the run's own version is under project/ in its output folder")
    for run_id, error in outcome.stuck.items():
        found[run_id].append(f"some files are still in {views[run_id].view.folder}: {error}")
    return found
