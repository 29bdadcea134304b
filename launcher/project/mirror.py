"""A host's copy of a project from another machine. It also keeps what jobs have added, such as datasets."""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec import Struct

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.host.files import file_lock
from launcher.project import rules, storage
from launcher.project.git import SENT_STATUS, GitStatus
from launcher.project.manifest import Entry, Known, digest_of, stamp_of
from launcher.project.rules import FolderKind

_KEEP_UPLOADS_S = 86400


class Piece(Struct, frozen=True, array_like=True):
    """A part of a content."""

    digest: str
    offset: int
    data: bytes


class Upload(Struct, frozen=True):
    """A project as one submission wants it."""

    files: dict[str, Entry]
    git: GitStatus


class Mirror:
    """Contents are gathered beside the project. Only `apply` changes the project, a whole file at a time."""

    def __init__(self, state_dir: str, key: str) -> None:
        self._folder = Path(state_dir, "projects", key)
        self.project = self._folder / "project"
        self.replaced = self._folder / "replaced"
        """Has the files that were changed on this host, and had to give way."""
        self._incoming = self._folder / "incoming"
        self._known_file = self._folder / "files.json"

    def lock(self) -> AbstractContextManager[None]:
        """Keep all other submissions from other machines out, until a job's code is frozen."""
        self._folder.parent.mkdir(exist_ok=True)
        return file_lock(self._folder.with_name("lock"))

    def begin(self, job_id: str, upload: Upload) -> dict[str, int]:
        """Note what a submission wants, and return the contents to send, each with the bytes that are here."""
        self._incoming.mkdir(parents=True, exist_ok=True)
        storage.save(self._incoming / f"{job_id}.json", upload)
        digests = {upload.files[name].digest for name in self._outdated(upload.files, self._known())}
        return {each: status.st_size if (status := storage.status_of(self._incoming / each)) else 0 for each in digests}

    def add(self, pieces: Iterable[Piece]) -> None:
        """Take in parts of contents."""
        for piece in pieces:
            with open(os.open(self._incoming / piece.digest, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as stream:
                stream.seek(piece.offset)
                stream.write(piece.data)

    def withdraw(self, job_id: str) -> None:
        """Forget what a submission wants, so that `apply` refuses it."""
        (self._incoming / f"{job_id}.json").unlink(missing_ok=True)

    def apply(self, job_id: str) -> list[str]:
        """Make the project what a submission wants. Return the files that have gone to `replaced`."""
        if (upload := storage.load(self._incoming / f"{job_id}.json", Upload)) is None:
            raise LaunchError(Exit.TERMINATED, "cancelled", "cancelled while the job was being submitted")
        known = self._known()
        outdated = {name: upload.files[name] for name in self._outdated(upload.files, known)}
        contents = {self._incoming / entry.digest for entry in outdated.values()}
        if broken := [file for file in contents if not file.exists() or digest_of(file) != file.name]:
            for file in broken:
                file.unlink(missing_ok=True)
            raise LaunchError(Exit.BUSY, "upload", "the project changed while it was being sent", "Launch it again.")
        self.project.mkdir(exist_ok=True)
        replaced = []
        for name in self._make_room(upload.files, outdated, known):
            storage.move(self.project / name, self.replaced / job_id / name)
            replaced.append(name)
        for name, entry in outdated.items():
            self._place(self._incoming / entry.digest, self.project / name, entry.mode)
            known[name] = Known(entry, stamp_of((self.project / name).lstat()))
        storage.save(self._known_file, {name: known[name] for name in upload.files})
        self._note_commit(upload.git)
        for file in self._incoming.iterdir():
            status = storage.status_of(file)  # Another submission may have just renamed it.
            if file in contents or (status and status.st_mtime < time.time() - _KEEP_UPLOADS_S):
                file.unlink()
        return replaced

    def _make_room(
        self, files: Mapping[str, Entry], outdated: Mapping[str, Entry], known: Mapping[str, Known]
    ) -> Iterator[str]:
        """Remove what the sender has no more, and yield each of this host's own files that is in the way."""
        gone, folders = known.keys() - files.keys(), storage.folders_of(files)
        for name in gone:
            if self._is_as_sent(name, known[name]):
                (self.project / name).unlink()
            elif (_is_code(name) or name in folders) and os.path.lexists(self.project / name):
                yield name
        for name in sorted(storage.folders_of(gone) - folders, reverse=True):
            with suppress_and_log("remove a folder that the sender has no more", OSError):
                (self.project / name).rmdir()
        for name in sorted(storage.folders_of(outdated)):
            if os.path.lexists(self.project / name) and not (self.project / name).is_dir():
                yield name
        for name, entry in outdated.items():
            versions = filter(None, (known.get(name), Known(entry, (0, 0, 0))))
            if os.path.lexists(self.project / name) and not any(self._is_as_sent(name, each) for each in versions):
                yield name

    def _known(self) -> dict[str, Known]:
        return storage.load(self._known_file, dict[str, Known]) or {}

    def _outdated(self, files: Mapping[str, Entry], known: Mapping[str, Known]) -> list[str]:
        """Code is always the sender's. Another file may have a job's results, which stay until the sender's changes."""

        def is_current(name: str) -> bool:
            if name not in known or known[name].entry != files[name] or not os.path.lexists(self.project / name):
                return False
            return not _is_code(name) or self._is_as_sent(name, known[name])

        return [name for name in files if not is_current(name)]

    def _is_as_sent(self, name: str, known: Known) -> bool:
        if (status := storage.status_of(file := self.project / name)) is None or stat.S_ISDIR(status.st_mode):
            return False
        return known.holds_for(status) or digest_of(file) == known.entry.digest

    def _place(self, content: Path, file: Path, mode: int) -> None:
        (draft := content.with_suffix(".draft")).unlink(missing_ok=True)
        if stat.S_ISLNK(mode):
            draft.symlink_to(os.fsdecode(content.read_bytes()))
        else:
            storage.copy(content, draft)
            draft.chmod(stat.S_IMODE(mode))
        storage.move(draft, file)

    def _note_commit(self, git: GitStatus) -> None:
        """Make the least that `git rev-parse HEAD` needs. The history stays with the sender."""
        storage.save(self._folder / SENT_STATUS, git)
        if git.commit:
            for name in ("objects", "refs"):
                (self.project / ".git" / name).mkdir(parents=True, exist_ok=True)
            storage.write(self.project / ".git/HEAD", f"{git.commit}\n".encode())


def _is_code(name: str) -> bool:
    return rules.is_code(os.path.basename(name), FolderKind.CODE)
