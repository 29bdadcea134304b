"""The life of a supervisor."""

import gc
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from launcher.engine import Engine, ledger
from launcher.engine.errands import hand_back
from launcher.errors import Exit, LaunchError, folder_error
from launcher.host.nvml import driver_if_sound
from launcher.host.users import caller
from launcher.plan import code
from launcher.runs import outcome
from launcher.runs.notify import notify
from launcher.runs.paths import host_state
from launcher.runs.store import History
from launcher.runs.submission import Submission, draft_record, first_record
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.queue_dir import QueueDir
from launcher.supervisor.admission import admit, refuse_if_busy
from launcher.supervisor.inbox import Cancelled, Inbox
from launcher.supervisor.journal import Journal
from launcher.supervisor.loop import Loop
from launcher.supervisor.prepare import is_preparing_for
from launcher.supervisor.readiness import make_ready
from launcher.supervisor.waiting import Waiting

PROCESS_NAME = "pyg-supervisor"
"""For `top`, and so that `killall launch` ends no detached job."""


def main() -> NoReturn:
    gc.freeze()
    gc.enable()
    with suppress(OSError):
        Path("/proc/self/comm").write_text(PROCESS_NAME)
    inbox = Inbox()
    if order := inbox.read_order():
        try:
            (_take_over if order.adopt else _supervise)(order.submission, inbox)
        except LaunchError as refusal:
            inbox.answer(refusal)
    os._exit(0)  # The viewer waits for our end, and an orderly one takes tens of milliseconds.


def _accept(submission: Submission, inbox: Inbox) -> None:
    """From here on nobody reads our stderr, so a bug's traceback goes to a file."""
    with suppress(OSError), (host_state(submission.settings.state_dir) / "supervisor.log").open("ab") as file:
        os.dup2(file.fileno(), 2)
    inbox.answer()
    if submission.tied:
        inbox.tie_to_viewer()


def _supervise(submission: Submission, inbox: Inbox) -> None:
    admission = admit(submission)
    revision = code.revision(submission.job.code)
    try:
        lock = submission.folder.claim()
        assert lock is not None
        draft = replace(
            draft_record(submission),
            image=admission.image_name,
            cpu_fallback=admission.cpu_fallback,
            driver=admission.host.driver,
        )
        # Not in the draft, which a sweep's runs copy: only the root's PID is cleared at the end.
        record = replace(first_record(submission, draft, revision), supervisor_pid=os.getpid())
        refuse_if_busy(admission, record)
        journal = Journal(record, submission.settings, lock, inbox.nudge_viewer)
        journal.warn(journal.id, admission.warnings)
        journal.save()
    except (LaunchError, OSError) as error:
        shutil.rmtree(submission.folder.path, ignore_errors=True)
        raise folder_error(error) from None
    _accept(submission, inbox)

    try:
        with inbox.interruptible():
            admission = make_ready(admission, journal)
    except Cancelled:
        journal.put(replace(journal.root, stopping=inbox.cancel))
        for run in journal.runs:
            journal.put(outcome.stopped(run, inbox.cancel or Exit.TERMINATED))
    except (LaunchError, OSError) as error:
        for run in journal.runs:
            journal.put(outcome.refused(run, folder_error(error)))
    else:
        inbox.hang_bell(admission.desk.board.hang_bell(journal.id))
        loop = Loop(submission, admission.desk, journal, inbox)
        loop.waiting = Waiting(admission, revision, journal, loop.running, inbox)
        loop.run()
    _finish(admission.desk, journal, inbox)


def _take_over(submission: Submission, inbox: Inbox) -> None:
    from launcher.supervisor.adoption import adopt

    settings = submission.settings
    lock = submission.folder.claim()
    record = History(settings.state_dir).get(submission.id)
    if lock is None or record.supervisor_pid is None:
        inbox.answer()
        return
    desk = Allocator(Engine(), driver_if_sound() if record.driver else None, QueueDir(settings.host_dir), settings)
    journal = Journal(replace(record, supervisor_pid=os.getpid()), settings, lock, inbox.nudge_viewer)
    loop = Loop(submission, desk, journal, inbox)
    inbox.hang_bell(desk.board.hang_bell(journal.id))
    adopt(loop, desk, journal, inbox)
    if loop.running.attempts:
        _accept(submission, inbox)
        loop.run()
        _finish(desk, journal, inbox)
    else:
        _finish(desk, journal, inbox, then=inbox.answer)


def _finish(desk: Allocator, journal: Journal, inbox: Inbox, then: Callable[[], None] = lambda: None) -> None:
    if journal.is_sweep and journal.root.active:
        journal.put(outcome.sweep_ended(journal.root, journal.runs))
    desk.board.clear(journal.id)
    _hand_files_back(desk, journal)
    journal.insist_on_saving()
    with suppress(LaunchError):  # With the engine down, the record keeps our PID and a later command clears up.
        ours = set(journal.run_ids)
        for left in ledger.containers(desk.engine, caller()):
            if left.id in ours or is_preparing_for(journal.id, left.name):
                ledger.remove(desk.engine, left.container)
        journal.put(replace(journal.root, supervisor_pid=None))
        journal.insist_on_saving()
    journal.release()
    then()
    if journal.root.state == "cancelled":
        inbox.release_viewer()
    if journal.root.supervisor_pid is None and (problem := notify(journal.whole)):
        journal.warn(journal.id, [problem])
        journal.try_to_save()


def _hand_files_back(desk: Allocator, journal: Journal) -> None:
    root = journal.root
    if root.job.user != "root" or not root.attempts:
        return
    with suppress(LaunchError):
        if hand_back(desk.engine, root.image, [root.output_dir, root.code_dir], root.submitted_at):
            return
    journal.warn(root.id, ["the files that the job wrote as root could not all be made yours"])
