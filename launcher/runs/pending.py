"""The submissions of this host that have no record yet. Each has a file with a draft of it, and keeps that locked.

The file of a launch that was killed stays, and shows that the job's folder was made on this host.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from launcher.errors import suppress_and_log
from launcher.host.files import file_lock, try_lock
from launcher.runs.paths import RunFolder, make_host_state, pending_dir
from launcher.runs.record import Record, decode_record
from launcher.timing import notice_if_slow


@contextmanager
def lock(state_dir: str) -> Iterator[None]:
    """Keep new submissions from beginning, and `launch clean` from deleting. Hold it to add or list drafts."""
    with (
        notice_if_slow("`launch clean`, or another launch") as notice,
        file_lock(make_host_state(state_dir) / "pending.lock"),
    ):
        notice.cancel()
        yield


@contextmanager
def submitting(state_dir: str, draft: Record) -> Iterator[None]:
    """Show a submission as under way for as long as the block lasts."""
    file = pending_dir(state_dir) / draft.id
    file.parent.mkdir(mode=0o700, exist_ok=True)
    with file_lock(file):
        try:
            file.write_text(json.dumps(msgspec.to_builtins(draft)))
            yield
        except BaseException:
            if not RunFolder(state_dir, draft.id).path.exists():
                discard(state_dir, draft.id)
            raise
        discard(state_dir, draft.id)


def under_way(state_dir: str) -> list[Record]:
    """Return the drafts whose command or supervisor is alive. Read the history after this, to miss no job."""
    return _drafts(state_dir, alive=True)


def interrupted(state_dir: str) -> list[Record]:
    """Return the drafts that nobody works on any more. A job may have got its record all the same."""
    return _drafts(state_dir, alive=False)


def discard(state_dir: str, job_id: str) -> None:
    """Delete a job's draft, if it has one."""
    with suppress_and_log(f"delete the draft of {job_id}", OSError):
        (pending_dir(state_dir) / job_id).unlink(missing_ok=True)


def _drafts(state_dir: str, alive: bool) -> list[Record]:
    found = []
    for file in pending_dir(state_dir).glob("*"):
        with suppress_and_log(f"read {file}", OSError, ValueError):
            if alive == (_is_locked(file) or _is_locked(RunFolder(state_dir, file.name).lock)):
                found.append(decode_record(json.loads(file.read_bytes())))
    return found


def _is_locked(file: Path) -> bool:
    if not os.path.exists(file):
        return False
    with file.open("rb") as stream:
        return not try_lock(stream.fileno(), fcntl.LOCK_SH)
