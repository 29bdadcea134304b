"""The files of one run: the project or a view of it, its home, and its guard's folder."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from launcher.errors import suppress_and_log
from launcher.guard import GuardFolder, with_guard
from launcher.guard.container.reporting import (
    BYTECODE_VARIABLE,
    DATASETS_VARIABLE,
    GPU_VARIABLE,
    LIVE_PROJECT_DIR,
    READ_ONLY_PROJECT_DIR,
)
from launcher.guard.folder import reporting_its_start
from launcher.host.files import remove_tree
from launcher.job import CACHE_DIR, HOME_DIR, PROJECT_DIR, Mount
from launcher.plan.folders import make_output_dir
from launcher.plan.run import Overlay, Plan
from launcher.project import storage
from launcher.project.view import View
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.values import replace


class RunFiles:
    """The folders of one run, or of a job's `prepare` step. The methods block."""

    def __init__(self, run: Record, folder: RunFolder) -> None:
        self.view = View(folder.view, run.job.code)
        self.guard = GuardFolder(folder.guard)
        self.kept = Path(run.output_dir, "project")
        """For what the run wrote in its view, and cannot move into the project."""
        self._run = run
        self._goes_on = bool(run.rerun_of or (run.job.session and run.job.snapshot))
        """Its output folder may hold an earlier run's files: it is a rerun, or a shell in a past run."""
        self._home = folder.home
        self._noted_events = folder.event_files
        self._kept_home = Path(run.output_dir, "home")

    @property
    def resumes_view(self) -> bool:
        """Whether the job that this run resumes has left files of its view in the output folder."""
        return self._goes_on and self.kept.is_dir() and not self.kept.samefile(self._run.job.code)

    def with_home_and_guard(self, plan: Plan, image_env: Mapping[str, str]) -> Plan:
        """Set those two folders up for an attempt, and return the plan that uses them."""
        job, env, mounts = plan.job, dict[str, str](), list[Mount]()
        if job.user != "root" and "HOME" not in job.env and all(each.target != HOME_DIR for each in plan.mounts):
            is_new = not self._home.exists()
            make_output_dir(str(self._home), job)
            for name in storage.files_in(self._kept_home) if is_new and self._goes_on else ():
                storage.link(self._kept_home / name, self._home / name)
            env["HOME"] = HOME_DIR
            mounts.append(Mount(str(self._home), HOME_DIR))
        if job.gpus.count and not self._run.cpu_fallback and not job.session:
            env[GPU_VARIABLE] = "required" if self._run.require_gpu else "given"
        if job.user == "caller":
            env[DATASETS_VARIABLE] = f"{CACHE_DIR}/datasets/{storage.digest(os.fsencode(job.code))[:12]}"
            given = image_env.keys() | job.env.keys()
            env |= {name: value for name, value in self._compiler_caches(plan).items() if name not in given}
        self.guard.install(job.user)
        plan = reporting_its_start(plan, self.guard.path)
        return with_guard(replace(plan, env=plan.env | env, mounts=(*plan.mounts, *mounts)), self.guard.path, image_env)

    def _compiler_caches(self, plan: Plan) -> dict[str, str]:
        """Return the variables that keep what Python, torch, Triton and CUDA compile, for each image and host.

        torch.compile misses some edits, and then gives wrong gradients: https://github.com/pytorch/pytorch/issues/144344.
        So it takes whole graphs only from runs of the same code.
        """
        run, folder = self._run, f"{CACHE_DIR}/compiled"
        own = f"{folder}/{storage.digest(os.fsencode(f'{plan.image} {os.uname().nodename}'))[:12]}"
        return {
            BYTECODE_VARIABLE: f"{folder}/bytecode",
            "TORCHINDUCTOR_CACHE_DIR": f"{own}/inductor",
            "TORCH_COMPILE_CACHE_KEY_TAG": run.code_hash if run.code_hash and not run.job.in_place else run.id,
            "TRITON_CACHE_DIR": f"{own}/triton",
            "CUDA_CACHE_PATH": f"{own}/cuda",
        }

    def with_view(self, plan: Plan, shared: Sequence[str], has_overlay: bool) -> Plan:
        """Make the view's folder, and return the plan that mounts it in the project's place."""
        project = self._run.job.code
        self.view.create()
        mounts = {each.target: each for each in plan.mounts} | {PROJECT_DIR: Mount(str(self.view.folder), PROJECT_DIR)}
        own = in_project(mounts)
        for name in (name for name in shared if own.isdisjoint(map(str, (name, *Path(name).parents)))):
            mounts[f"{PROJECT_DIR}/{name}"] = Mount(f"{project}/{name}", f"{PROJECT_DIR}/{name}")
        links = [] if has_overlay else [Mount(project, READ_ONLY_PROJECT_DIR, read_only=True)]
        return replace(
            plan,
            mounts=(*mounts.values(), Mount(project, LIVE_PROJECT_DIR), *links),
            overlay=Overlay(project, str(self.view.work_folder)) if has_overlay else None,
        )

    def remove_dataset_links(self, links: Collection[str]) -> None:
        """Remove the links to shared datasets, which the guard has made at these paths of the container."""
        for target, folder in ((PROJECT_DIR, self.view.folder), (HOME_DIR, self._home)):
            for link in (folder / Path(each).relative_to(target) for each in links if each.startswith(f"{target}/")):
                with suppress_and_log(f"remove the link {link}", OSError):
                    if link.is_symlink() and link.parent.resolve().is_relative_to(folder.resolve()):
                        link.unlink()

    def event_files(self) -> set[str]:
        """Return the TensorBoard files that the run has written beside its code, by their paths in the project."""
        written = [*self.guard.file_use().written, *(self.view.written() if self.view.exists() else ())]
        return event_files_among(written).union(storage.load(self._noted_events, list[str]) or ())

    def note_event_files(self) -> None:
        """Keep that list after an attempt. Once the files are in the project, nothing else says whose they are."""
        if names := self.event_files():
            storage.save(self._noted_events, sorted(names))

    def remove_caches(self) -> None:
        """Remove the hidden files and folders of the run's home: caches, settings and logins."""
        for path in self._home.glob(".*"):
            with suppress_and_log(f"remove {path}", OSError):
                remove_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def copy_unmoved(self, output_dir: Path) -> None:
        """Copy what a finished run still has in its view and home, as until its sweep ends, into an output folder."""
        for name in self.view.written() if self.view.exists() and not self._run.job.snapshot else ():
            storage.copy(self.view.folder / name, output_dir / self.kept.name / name)
        for name in storage.files_in(self._home):
            storage.copy(self._home / name, output_dir / self._kept_home.name / name)

    def copy_for_sender(self) -> None:
        """Copy what the run wrote beside its code into its output folder, from where another machine fetches it."""
        with suppress_and_log("copy a run's files into its output folder", OSError):
            for name in self.view.written():
                storage.copy(self.view.folder / name, self.kept / name)

    def keep_home(self) -> list[str]:
        """Move the rest of the run's home to its output, and return the names at its top."""
        self.remove_caches()
        names = [name for name in storage.files_in(self._home) if not name.startswith(".")]
        for name in names:
            storage.move(self._home / name, self._kept_home / name)
        remove_tree(self._home)
        return sorted({name.partition(os.sep)[0] for name in names})


def event_files_among(names: Iterable[str]) -> set[str]:
    """Pick event files by TensorBoard's own rule. A job's report may name any path, also one that leads out."""
    events = (name for name in names if "tfevents" in os.path.basename(name))
    return {name for name in events if not os.path.isabs(name) and ".." not in name.split("/")}


def in_project(paths: Iterable[str]) -> set[str]:
    """Return those of a container's paths that lie in the project, relative to that."""
    return {path.removeprefix(f"{PROJECT_DIR}/") for path in paths if path.startswith(f"{PROJECT_DIR}/")}
