"""Frozen code: a job's files as submitted, the store that has each content once, and how the project differs later."""

import fcntl
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.project import rules, storage
from launcher.project.activity import Written
from launcher.project.scan import find_code, too_much_code
from launcher.values import replace

MAX_MIB = 2048

_HASH_LENGTH = 12
_CREDENTIALS = re.compile(rb"://[^/\s:@]*:[^/\s@$<{]+@|PRIVATE KEY-----\r?\n")


class CodeFile(Struct, frozen=True, array_like=True):
    """One file or link, as it was when it was frozen."""

    digest: str
    mode: int
    size: int
    modified_ns: int
    changed_ns: int

    def is_unchanged(self, file: str, status: os.stat_result | None) -> bool:
        """Tell whether a file with that status still has this content."""
        if status is None or (status.st_mode, status.st_size) != (self.mode, self.size):
            return False
        with suppress_and_log(f"read {file}", OSError):
            return status.st_ctime_ns == self.changed_ns or storage.digest(storage.content_of(file)) == self.digest
        return False


class FrozenCode(Struct, frozen=True):
    """A job's code. It is stored in the job's folder, so a field is never renamed and a new one has a default."""

    hash: str
    files: dict[str, CodeFile]
    skipped: frozenset[str] = frozenset()
    """The folders that were not searched."""
    left_out: dict[str, int] = {}
    """Code that was not stored, since it holds a secret or cannot be read, with when it was last saved."""
    job_files: frozenset[str] = frozenset()
    """They do not count for the hash."""
    follows: frozenset[str] = frozenset()
    """The jobs whose results this one is to see, even in place of a frozen file."""

    @property
    def lasting_files(self) -> set[str]:
        """Those that stay code when a run changes them. JSON, or a file without a suffix, is then a result."""
        return {name for name in self.files if os.path.splitext(name)[1] not in ("", ".json")}


class Comparison(Struct, frozen=True):
    """A job's code beside its project as that is now."""

    files: dict[str, CodeFile]
    """The frozen files, without those that the job is to see in a newer state."""
    changed: list[str]
    """Those of them that were edited or deleted."""
    added: list[str]
    """Source files that are new."""


class CodeStore:
    """The contents of all of a user's frozen files, by their digests."""

    def __init__(self, state_dir: str) -> None:
        self._folder = Path(state_dir, "code")

    def freeze(self, project: str, found: Mapping[str, os.stat_result], secrets: Collection[bytes]) -> FrozenCode:
        """Store these files of a project, except those that hold a secret. Hold `lock` until the result is saved."""
        if sum(status.st_size for status in found.values()) > MAX_MIB * 2**20:
            raise too_much_code(project, f"{MAX_MIB // 1024} GiB")
        files, left_out, job_files = {}, {}, set()
        for name, status in sorted(found.items()):
            content = None
            with suppress_and_log(f"read {name}", OSError):
                content = storage.content_of(f"{project}/{name}")
            if content and rules.is_job_file(name, content):
                job_files.add(name)
            if content is None or _holds_secret(name, content, secrets):
                left_out[name] = status.st_mtime_ns
            else:
                digest = self._add(content)
                files[name] = CodeFile(digest, status.st_mode, len(content), status.st_mtime_ns, status.st_ctime_ns)
        counted = [
            (name, each.digest, stat.S_ISLNK(each.mode)) for name, each in files.items() if name not in job_files
        ]
        code_hash = storage.digest(ascii(counted).encode())[:_HASH_LENGTH]
        return FrozenCode(code_hash, files, left_out=left_out, job_files=frozenset(job_files))

    def read(self, file: CodeFile) -> bytes:
        """Return a frozen file's content."""
        with suppress_and_log("read stored code", FileNotFoundError):
            if storage.digest(content := storage.content_of(self._path(file.digest))) == file.digest:
                return content
        message = f"the job's stored code in {self._folder} is gone or damaged"
        raise LaunchError(Exit.UNAVAILABLE, "snapshot", message, "`launch rerun` runs the code as it is now.")

    def remove_unused(self, lists: Iterable[Path]) -> None:
        """Remove each content that none of these saved `FrozenCode` names. Raise if a launch is storing code."""
        with self.lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            saved = filter(None, (storage.load(file, FrozenCode) for file in lists))
            used = {self._path(file.digest) for code in saved for file in code.files.values()}
            for file in self._folder.glob("??/*"):
                if str(file) not in used:
                    file.unlink()

    @contextmanager
    def lock(self, kind: int = fcntl.LOCK_SH) -> Iterator[None]:
        """Keep `remove_unused` from taking what has been stored and is not yet in a saved list."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self._folder / "lock", "a+b") as file:
            fcntl.flock(file, kind)
            yield

    def _add(self, content: bytes) -> str:
        digest = storage.digest(content)
        stored = storage.status_of(path := self._path(digest))
        if stored is None or stored.st_size != len(content):  # A power cut may have emptied it.
            os.makedirs(os.path.dirname(path), exist_ok=True)
            storage.write(Path(path), content)
        return digest

    def _path(self, digest: str) -> str:
        return f"{self._folder}/{digest[:2]}/{digest[2:]}"


def freeze(
    project: str, store: CodeStore, skipped: frozenset[str], written: Mapping[str, Written], secrets: Collection[bytes]
) -> FrozenCode:
    """Store a project's code, which is none of what runs have written."""
    results = {name: each for name, each in written.items() if not each.was_code}
    found = {name: each for name, each in find_code(project, skipped).items() if not _writer(name, each, results)}
    return replace(store.freeze(project, found, secrets), skipped=skipped)


def compare(project: str, code: FrozenCode, written: Mapping[str, Written]) -> Comparison:
    """Find out what has become of a job's code in its project."""
    found, files, changed = find_code(project, code.skipped), {}, []
    for name, file in code.files.items():
        status = found.get(name) or storage.status_of(f"{project}/{name}")
        if file.is_unchanged(f"{project}/{name}", status):
            files[name] = file
        elif _writer(name, status, written) not in code.follows:
            files[name] = file
            changed.append(name)
    new = (name for name in found.keys() - code.files.keys() - code.left_out.keys() if rules.is_source(name))
    return Comparison(files, changed, [name for name in new if not _writer(name, found[name], written)])


def edits(project: str, code: FrozenCode, written: Mapping[str, Written]) -> set[str]:
    """Return the frozen files that somebody other than the job and those before it has changed. Job files aside."""
    statuses = {name: storage.status_of(f"{project}/{name}") for name in code.files.keys() - code.job_files}
    changed = (name for name, each in statuses.items() if not code.files[name].is_unchanged(f"{project}/{name}", each))
    return {name for name in changed if _writer(name, statuses[name], written) not in code.follows}


def edits_of_unstored(project: str, code: FrozenCode) -> set[str]:
    """Return the code that could not be stored and has been saved since. A view shows those edits too."""
    statuses = {name: storage.status_of(f"{project}/{name}") for name in code.left_out.keys() - code.job_files}
    return {name for name, each in statuses.items() if not each or each.st_mtime_ns != code.left_out[name]}


def _writer(name: str, status: os.stat_result | None, written: Mapping[str, Written]) -> str | None:
    return written[name].job_id if name in written and written[name].holds_for(status) else None


def _holds_secret(name: str, content: bytes, secrets: Collection[bytes]) -> bool:
    """In source other than setup.py, a URL with a password is mostly an example."""
    is_configuration = not rules.is_source(name) or os.path.basename(name) == "setup.py"
    return any(each in content for each in secrets) or (is_configuration and bool(_CREDENTIALS.search(content)))
