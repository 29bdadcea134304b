"""Hands a command line, with its job and its secrets, to a second session on a host, which may have a terminal."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from launcher.api.sending import Shipment, received, send
from launcher.job import Job
from launcher.remote import frames, ssh
from launcher.remote.calls import on, remote_callable
from launcher.runs.paths import make_host_state
from launcher.settings.load import settings_to_follow_jobs


class Staged(Struct, frozen=True):
    """A command for this host. Its job takes the place of any that its words name, whose files are the sender's."""

    words: list[str]
    job: Job | None = None
    secrets: dict[str, str] = {}


def run_on(host: str, words: Sequence[str], job: Job | None = None, with_stdin: bool = True, **how: bool) -> int:
    """Run `launch WORDS` on a host with our streams, and return its exit code. `how` is for `send`.

    ssh reads all of stdin, whether or not the command does.
    """
    stage = on(host, _stage)
    token = send(host, job, lambda sent: stage(list(words), sent), **how) if job else stage(list(words), None)
    return ssh.run_attached(host, "staged", f"{int(token, 16):x}", with_stdin=with_stdin)


def take(token: str) -> Staged:
    """On the host: return the command that waits under that name."""
    with open(fifo := _fifo(token), "rb") as stream:
        fifo.unlink()
        return msgspec.convert(frames.read(stream), Staged)


def _fifo(token: str) -> Path:
    """Through a FIFO, no secret is on a disk or in a command line."""
    return make_host_state(settings_to_follow_jobs().state_dir) / f"staged-{int(token, 16):x}"


@remote_callable
def _stage(words: list[str], shipment: Shipment | None) -> str:
    staged, token = Staged(words), os.urandom(8).hex()
    if shipment:
        with received(shipment) as job:
            staged = Staged(words, job, shipment.secrets)

    def write() -> None:
        with open(_fifo(token), "wb") as stream:
            frames.write(stream, staged)

    os.mkfifo(_fifo(token), 0o600)
    threading.Thread(target=write, daemon=True).start()
    return token
