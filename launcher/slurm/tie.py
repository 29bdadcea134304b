"""A tied job's guard: a process on the login node that cancels the job when its viewer is gone."""

import select
import signal
import socket
from contextlib import suppress

from launcher.host.children import execute
from launcher.runs.record import Record
from launcher.settings import Settings
from launcher.slurm import tracking
from launcher.slurm.mailbox import Mailbox

_POLL = 0.25


def relink(record: Record, settings: Settings) -> socket.socket | None:
    """The guard stirs the link as it polls, and closes it when the job has ended."""
    mailbox = Mailbox(settings.state_dir, record.id)
    with mailbox.crashes.with_name("guard.log").open("ab") as crashes:
        child = execute(mailbox.command("tie"), stderr=crashes.fileno())
    child.reap_when_it_ends()
    return child.link


def guard(mailbox: Mailbox) -> int:
    settings, link = mailbox.order().submission.settings, socket.socket(fileno=0)
    link.setblocking(False)
    while (record := tracking.current(mailbox.id, settings, with_runs=False)).active:
        with suppress(OSError):
            link.send(b".")
        if select.select([link], [], [], _POLL)[0]:  # The viewer sends nothing, so this is its end.
            tracking.cancel(record, settings, signal.SIGTERM)
            break
    return 0
