"""A host's copy of a project from another machine. It also keeps what jobs have added, such as datasets."""

import os
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec import Struct

from launcher.errors import Exit, LaunchError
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
        known, replaced = self._known(), []
        outdated = {name: upload.files[name] for name in self._outdated(upload.files, known)}
        contents = {self._incoming / entry.digest for entry in outdated.values()}
        if broken := [file for file in contents if not file.exists() or digest_of(file) != file.name]:
            for file in broken:
                file.unlink(missing_ok=True)
            raise LaunchError(Exit.BUSY, "upload", "the project changed while it was being sent", "Launch it again.")
        self.project.mkdir(exist_ok=True)
        for name in known.keys() - upload.files.keys():
            if self._is_as_sent(name, known.pop(name)):
                (self.project / name).unlink()
        for name, entry in outdated.items():
            file = self.project / name
            if os.path.lexists(file) and not self._is_as_sent(name, known.get(name) or Known(entry, (0, 0, 0))):
                storage.move(file, self.replaced / job_id / name)
                replaced.append(name)
            self._place(self._incoming / entry.digest, file, entry.mode)
            known[name] = Known(entry, stamp_of(file.lstat()))
        storage.save(self._known_file, known)
        self._note_commit(upload.git)
        for file in self._incoming.iterdir():
            if file in contents or file.stat().st_mtime < time.time() - _KEEP_UPLOADS_S:
                file.unlink()
        return replaced

    def _known(self) -> dict[str, Known]:
        return storage.load(self._known_file, dict[str, Known]) or {}

    def _outdated(self, files: Mapping[str, Entry], known: Mapping[str, Known]) -> list[str]:
        """Code is always the sender's. Another file may have a job's results, which stay until the sender's changes."""

        def is_current(name: str) -> bool:
            if name not in known or known[name].entry != files[name] or not os.path.lexists(self.project / name):
                return False
            return not rules.is_code(os.path.basename(name), FolderKind.CODE) or self._is_as_sent(name, known[name])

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
