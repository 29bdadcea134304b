"""A run's view of its project: a folder of its own that has the frozen code, and takes all that the run writes.

The rest of the project shows through an overlay. Where there is none, the folder gets copies of the project's newest
files, and links to a read-only mount for the others.
"""

import os
import re
import shutil
import stat
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path

from msgspec import Struct

from launcher.errors import suppress_and_log
from launcher.host.files import remove_tree
from launcher.project import rules, storage
from launcher.project.code import CodeFile, CodeStore
from launcher.project.scan import list_folder

_LOWER_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "tmpfs", "zfs", "f2fs", "overlay")
"""Local ones: the engine reads the project as root, which an NFS server does not let in."""
_UPPER_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "tmpfs", "f2fs")
_FIRST_KERNEL = (5, 8)
"""From which any user may make the overlay's mark that hides a file."""


class Budget(Struct, frozen=True):
    """How much of the project a view copies."""

    entries: int
    """Of the folders that are listed, from the top down."""
    files: int
    bytes: int
    suffixes: tuple[str, ...] = ("",)


WITHOUT_OVERLAY = Budget(entries=10_000, files=1000, bytes=256 * 2**20)
_UNDER_OVERLAY = Budget(entries=1000, files=100, bytes=4 * 2**20, suffixes=rules.LINE_SUFFIXES)
"""Only a copy shows which lines are the run's, once others have appended to the project's file too."""


class Original(Struct, frozen=True, array_like=True):
    """A file or link as the view gave it to the run."""

    size: int
    modified_ns: int
    digest: str | None = None


class ViewState(Struct):
    """What is known of a view's files. It is stored, so a field is never renamed and a new one has a default."""

    originals: dict[str, Original] = {}
    being_added: list[str] = []
    """Files that may be half copied. No run has seen them."""
    appended: dict[str, int] = {}
    """The files that the run was seen to append to, each with its size before that."""
    resumed: list[str] = []
    """Files that an earlier job has left in the output folder."""
    covered: list[str] = []
    """Mount points."""
    hidden: list[str] = []
    """The project's files that the run was not shown, and so must not replace."""


class Contents(Struct, frozen=True):
    """What a view shows in place of the project as it is."""

    code: Mapping[str, CodeFile]
    hidden: Collection[str]
    """Source files that were added after the submission, and what other runs of the sweep have left."""
    covered: Collection[str] = ()
    """Mount points."""
    never_copied: Collection[str] = ()
    """Files with secrets."""
    appended: Collection[str] = ()
    """The files that the job's shell scripts append to."""


class View:
    """The view of one run. Between attempts its folder holds nothing but what the run has written."""

    def __init__(self, folder: Path, project: str) -> None:
        self.folder = folder
        self.work_folder = folder.with_suffix(".work")
        """The overlay's."""
        self._state_file = folder.with_suffix(".view")
        self._project = Path(project)

    def exists(self) -> bool:
        """Tell whether the run has a view."""
        return self._state_file.exists()

    def state(self) -> ViewState:
        """Read what is known of the view's files."""
        return storage.load(self._state_file, ViewState) or ViewState()

    def create(self) -> None:
        """Make the view's folders, unless they exist."""
        self.work_folder.mkdir(parents=True, exist_ok=True)
        self._make_folders([""])
        if not self.exists():
            storage.save(self._state_file, ViewState())

    def resume(self, earlier: Path) -> None:
        """Take over the files of the job that this run resumes, unless that has been done."""
        if not (state := self.state()).resumed:
            state.resumed = list(storage.files_in(earlier))
            for name in state.resumed:
                storage.link(earlier / name, self.folder / name)
            storage.save(self._state_file, state)

    def fill(self, contents: Contents, store: CodeStore, links_to: str | None) -> None:
        """Add all that a run is to find, under what it has written. `links_to` is None where there is an overlay."""
        self.strip()
        state, own = self.state(), set(storage.files_in(self.folder))
        folders, copied, linked = self._choose(contents, _UNDER_OVERLAY if links_to is None else WITHOUT_OVERLAY)
        if links_to is None:
            present = {name for name in contents.appended if (self._project / name).is_file()}
            folders, copied, linked = [], [*{*copied, *present} - {*contents.code, *contents.hidden}], []
        taken = {*own, *contents.covered}
        state.covered, state.hidden = list(contents.covered), list(contents.hidden)
        state.being_added = [name for name in (*contents.code, *copied, *linked) if not _lies_in(name, taken)]
        storage.save(self._state_file, state)

        self._make_folders(["", *folders, *map(os.path.dirname, state.being_added)])
        to_link = set(linked)
        for name in state.being_added:
            if name in contents.code:
                state.originals[name] = self._add_code(name, contents.code[name], store)
            elif name in to_link:
                (self.folder / name).symlink_to(f"{links_to}/{name}")
                state.originals[name] = self._original(name)
            else:
                with suppress_and_log(f"copy {name}", FileNotFoundError, PermissionError):
                    state.originals[name] = self._add_copy(name)
        if links_to is None:  # Another job may yet make a file that this one appends to.
            self._hide(name for name in (*contents.hidden, *contents.appended) if not _lies_in(name, taken))
        state.being_added, state.appended = [], dict.fromkeys(contents.appended, 0) | state.appended
        storage.save(self._state_file, state)

    def note_appended(self, sizes: Mapping[str, int], overwritten: Collection[str]) -> None:
        """Note the files that an attempt has appended to, each with its size before that.

        One that it also wrote anew is the run's own log, unless that was just the header for its one row.
        """
        state = self.state()
        appended = dict(sizes) | state.appended
        for name in appended.keys() & overwritten:
            with suppress_and_log(f"count the lines of {name}", OSError), open(self.folder / name, "rb") as lines:
                if len(list(islice(lines, 3))) > 2:
                    del appended[name]
        if appended != state.appended:
            state.appended = appended
            storage.save(self._state_file, state)

    def strip(self, links_to: str | None = None, keep: Collection[str] = ()) -> None:
        """Remove all that the run has not written, except the files to keep. `links_to` is as for `fill`."""
        state = self.state()
        unseen, covered = set(state.being_added), set(state.covered)
        for parent, folders, files in os.walk(self.folder):
            for path in (os.path.join(parent, name) for name in (*folders, *files)):
                name, status = path[len(str(self.folder)) + 1 :], os.lstat(path)
                if stat.S_ISDIR(status.st_mode) and ~status.st_mode & stat.S_IRWXU and status.st_uid == os.getuid():
                    os.chmod(path, status.st_mode | stat.S_IRWXU)  # Or nothing could move out of it.
                if stat.S_ISDIR(status.st_mode) or name in keep:
                    continue
                is_file = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
                is_ours = name in unseen or name in covered or _is_as_given(state.originals.get(name), status)
                with suppress_and_log(f"tidy {path}", PermissionError):
                    if is_ours or not is_file or rules.is_disposable(name):
                        os.unlink(path)
                    elif links_to and stat.S_ISLNK(status.st_mode):
                        self._copy_renamed(Path(path), links_to)

    def written(self) -> list[str]:
        """Return the files that the run has made or changed."""
        originals, names = self.state().originals, storage.files_in(self.folder)
        return [name for name in names if not _is_as_given(originals.get(name), os.lstat(self.folder / name))]

    def remove(self) -> None:
        """Remove the view, except for any files that are still in it."""
        with suppress_and_log(f"remove {self.folder}", OSError):
            storage.remove_empty_folders(self.folder)
        with suppress_and_log("remove the overlay's own folder, which only root can list", OSError):
            (self.work_folder / "work").rmdir()
        remove_tree(self.work_folder)
        self._state_file.unlink(missing_ok=True)

    def _choose(self, contents: Contents, budget: Budget) -> tuple[list[str], list[str], list[str]]:
        """Divide what is not code into the folders to make, the files to copy, and the files and folders to link."""
        with_code = storage.folders_of([*contents.code, *contents.hidden])
        left_out = {*contents.code, *contents.hidden, *contents.covered}
        folders, files, linked = [], {}, []
        waiting, entries_left = deque([""]), budget.entries
        while waiting:
            folder = waiting.popleft()
            is_needed = budget is WITHOUT_OVERLAY and folder in with_code
            entries = list_folder(f"{self._project}/{folder}", None if is_needed or not folder else entries_left + 1)
            if folder and not is_needed and (len(entries) > entries_left or rules.is_generated(entries)):
                linked.append(folder)
                continue
            folders.append(folder)
            entries_left = max(entries_left - len(entries), 0)
            for entry in entries.values():
                if (name := os.path.join(folder, entry.name)) in left_out or entry.name == "__pycache__":
                    continue
                if entry.is_dir(follow_symlinks=False):
                    (linked if entry.name == ".git" else waiting).append(name)
                elif name.endswith(budget.suffixes) and name not in with_code:
                    with suppress_and_log(f"look at {name}", OSError):
                        files[name] = entry.stat(follow_symlinks=False)
        copied = _newest(files, contents.never_copied, budget)
        return folders, copied, [*linked, *files.keys() - set(copied)]

    def _make_folders(self, names: Collection[str]) -> None:
        """Make folders as open as the project's, for a job with another `user`."""
        for name in sorted(storage.folders_of(f"{each}/" for each in set(names))):
            if not os.path.lexists(folder := self.folder / name):
                folder.mkdir()
                if (self._project / name).is_dir():
                    folder.chmod((self._project / name).stat().st_mode | stat.S_IRWXU)

    def _add_code(self, name: str, file: CodeFile, store: CodeStore) -> Original:
        path, live = f"{self.folder}/{name}", f"{self._project}/{name}"
        if stat.S_ISLNK(file.mode):
            os.symlink(os.fsdecode(store.read(file)), path)
            return self._original(name, file.digest)
        with open(path, "wb") as stream:
            os.fchmod(stream.fileno(), file.mode)
            stream.write(store.read(file))
        # What Python or make has compiled from the project's file must not pass for this one's, if the two differ.
        status = storage.status_of(live)
        is_same = status and file.is_unchanged(live, status)
        modified_ns = status.st_mtime_ns if status and is_same else os.lstat(path).st_mtime_ns - 1
        os.utime(path, ns=(modified_ns, modified_ns))
        return self._original(name, file.digest)

    def _add_copy(self, name: str) -> Original:
        shutil.copy2(self._project / name, path := self.folder / name, follow_symlinks=False)
        may_be_appended_to = name.endswith(rules.LINE_SUFFIXES) or path.lstat().st_size <= rules.MAX_CONFIG_BYTES
        return self._original(name, storage.digest(storage.content_of(path)) if may_be_appended_to else None)

    def _original(self, name: str, digest: str | None = None) -> Original:
        status = os.lstat(f"{self.folder}/{name}")
        return Original(status.st_size, status.st_mtime_ns, digest)

    def _hide(self, names: Iterator[str]) -> None:
        """Make the overlay's mark of a deleted file: for each file, or for the first of its folders that is missing."""
        for name in names:
            path = Path(name)
            while not (self._project / path.parent).is_dir():
                path = path.parent
            is_behind_link = (self._project / path.parent).resolve() != self._project.resolve() / path.parent
            if not is_behind_link and not (self._project / path).is_dir() and not (self._project / path).is_symlink():
                self._make_folders([os.path.dirname(path)])
                if not os.path.lexists(self.folder / path):
                    os.mknod(self.folder / path, stat.S_IFCHR, 0)

    def _copy_renamed(self, link: Path, links_to: str) -> None:
        """Give a link that the run has renamed the file that it stood for, which the run may have replaced."""
        target = Path(os.readlink(link))
        if target.is_relative_to(links_to) and (file := self._project / target.relative_to(links_to)).is_file():
            storage.copy(file, link)


def copy_or_link(source: Path, target: Path, links_to: str) -> None:
    """Give a folder copies of another's newest files, and for the rest links to where that is mounted read-only."""
    files = storage.statuses_of(source, storage.files_in(source))
    copied = {name for name in _newest(files, (), WITHOUT_OVERLAY) if os.access(source / name, os.R_OK)}
    for name in files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if name in copied or (source / name).is_symlink():
            shutil.copy2(source / name, target / name, follow_symlinks=False)
        else:
            (target / name).symlink_to(f"{links_to}/{name}")


def mount_table() -> dict[str, str]:
    """Return the type of the file system on each of this machine's mount points."""
    table = {}
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).split("\n")[:-1]:
        _, point, kind, *_ = line.split(" ")
        table[re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)] = kind
    return table


def can_overlay(project: str, view: str, mounts: dict[str, str], kernel: str) -> bool:
    """Tell whether these two folders, given by their real paths, can form an overlay on that release of Linux."""

    def file_system(path: str) -> str | None:
        return next((mounts[str(each)] for each in (Path(path), *Path(path).parents) if str(each) in mounts), None)

    return (
        tuple(map(int, re.findall(r"\d+", kernel)[:2])) >= _FIRST_KERNEL
        and not re.search(r'[,:\\"]', project + view)
        and not Path(view).is_relative_to(project)
        and file_system(project) in _LOWER_FILE_SYSTEMS
        and file_system(view) in _UPPER_FILE_SYSTEMS
    )


def overlay_options(project: str, view: str, work: str) -> str:
    """Return the mount's options. Without the last three, a file of the view may lack its content."""
    return f"lowerdir={project},upperdir={view},workdir={work},index=off,metacopy=off,redirect_dir=off"


def _is_as_given(original: Original | None, status: os.stat_result) -> bool:
    """Tell whether a view's file with that status is one that the run has left alone."""
    return original is not None and (original.size, original.modified_ns) == (status.st_size, status.st_mtime_ns)


def _newest(files: Mapping[str, os.stat_result], never_copied: Collection[str], budget: Budget) -> list[str]:
    """Return the project's links, and the newest of its files as far as the budget goes."""
    chosen, bytes_left = list[str](), budget.bytes
    for name, status in sorted(files.items(), key=lambda each: -each[1].st_mtime_ns):
        fits = len(chosen) < budget.files and status.st_size <= bytes_left
        is_private = name in never_copied or rules.may_hold_secret(os.path.basename(name))
        if stat.S_ISLNK(status.st_mode) or (fits and stat.S_ISREG(status.st_mode) and not is_private):
            chosen.append(name)
            bytes_left -= status.st_size
    return chosen


def _lies_in(name: str, paths: Collection[str]) -> bool:
    while name and name not in paths:
        name = os.path.dirname(name)
    return bool(name)
