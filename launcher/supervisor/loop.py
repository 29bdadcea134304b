"""The supervisor's main loop, from the first wait to the last exit."""

import os
import threading
from contextlib import suppress
from dataclasses import replace

from launcher.errors import Exit, LaunchError
from launcher.host.users import user_name
from launcher.placement import Demand
from launcher.runs import outcome
from launcher.runs.record import Record
from launcher.runs.submission import Submission
from launcher.scheduling.allocator import Allocator
from launcher.supervisor.attempt import Attempt
from launcher.supervisor.conclusion import conclude
from launcher.supervisor.inbox import Inbox
from launcher.supervisor.journal import Journal
from launcher.supervisor.running import Running
from launcher.supervisor.waiting import Waiting


class Loop:
    def __init__(self, submission: Submission, desk: Allocator, journal: Journal, inbox: Inbox) -> None:
        self.running = Running(submission, desk, journal)
        self.waiting: Waiting | None = None
        """None after an adoption: what had not started cannot, since its secrets died with its supervisor."""
        self._desk = desk
        self._journal = journal
        self._inbox = inbox
        self._spent: list[Attempt] = []
        self._removals: list[threading.Thread] = []

    def run(self) -> None:
        rung = True
        while self.running.attempts or self._waiting_runs:
            rung = self._inbox.sleep(self.step(rung))
        for removal in self._removals:
            removal.join()

    def step(self, rung: bool) -> float:
        """Returns the seconds until the next step is due."""
        self._heed_cancellations()  # First: another user may have stopped a container while we were away.
        ended = list(self.running.ended())
        for run_id, attempt in ended:
            self._settle(run_id, attempt)
        pause = self.waiting.tend(prompted=rung or bool(ended)) if self.waiting else float("inf")
        pause = min(pause, self.running.tend(self._inbox.kill))
        if self._journal.try_to_save():
            self._remove_spent()
        return pause if self.running.attempts or self._waiting_runs else 0

    @property
    def _waiting_runs(self) -> dict[str, Demand | None]:
        return self.waiting.runs if self.waiting else {}

    def _heed_cancellations(self) -> None:
        journal = self._journal
        requests = self._desk.board.asked_to_cancel()
        code = journal.root.stopping if journal.is_sweep else None
        code = code or self._inbox.cancel or (Exit.TERMINATED if journal.id in requests else None)
        if code and journal.is_sweep:
            self.running.stop(journal.id, code)
        for run_id in [*self.running.attempts, *self._waiting_runs] if code else requests:
            request = requests.get(run_id) or requests.get(journal.id)
            if attempt := self.running.attempts.get(run_id):
                if request and not journal[run_id].stopping:
                    attempt.cancel_asked_at = request.made_at
                self.running.stop(run_id, code or Exit.TERMINATED)
            elif run_id in self._waiting_runs:
                del self._waiting_runs[run_id]
                journal.put(outcome.stopped(journal[run_id], code or Exit.TERMINATED))
            else:
                continue
            if request and request.uid != os.getuid():
                journal.warn(journal.id, [f"cancelled by {user_name(request.uid)}"])

    def _settle(self, run_id: str, attempt: Attempt) -> None:
        journal, record = self._journal, self._journal[run_id]
        if self.waiting and not record.stopping and self._is_false_start(attempt):
            with suppress(LaunchError):
                attempt.container.remove()
            journal.put(replace(_queued_again(record), attempts=record.attempts - 1))
            self.waiting.retry(run_id, attempt.demand)
            return
        self._spent.append(attempt)
        conclusion = conclude(record, attempt, self._desk)
        journal.warn(run_id, conclusion.warnings)
        ended = replace(conclusion.record, warnings=journal[run_id].warnings)
        if self.waiting and conclusion.again and ended.diagnosis:
            attempt.log.say(
                f"attempt {record.attempts} failed ({ended.diagnosis.cause}); trying again with {conclusion.again}"
            )
            journal.put(_queued_again(journal[run_id]))
            self.waiting.retry(run_id, conclusion.again)
            return
        journal.put(ended)
        if journal.is_sweep and not journal.root.stopping:
            journal.log.say(
                f"run {run_id} {ended.state}" + (f" with exit {ended.exit_code}" if ended.exit_code else "")
            )

    def _is_false_start(self, attempt: Attempt) -> bool:
        """Whether the container never ran, for a reason that a new one will not meet."""
        if attempt.error is None:
            return attempt.ending is not None and attempt.ending.started_at is None
        engine = self._desk.engine
        if "rlimit" in attempt.error.message and attempt.locks_memory:
            engine.may_lock_memory = False
            return True
        # We were frozen for so long that another launcher took the container for stale.
        return "No such container" in attempt.error.message

    def _remove_spent(self) -> None:
        """In threads, so that the next run need not wait for it."""

        def remove(attempt: Attempt) -> None:
            with suppress(LaunchError):
                attempt.container.remove()

        self._removals = [removal for removal in self._removals if removal.is_alive()]
        while self._spent:
            self._removals.append(threading.Thread(target=remove, args=[self._spent.pop()], daemon=True))
            self._removals[-1].start()


def _queued_again(record: Record) -> Record:
    return replace(record, state="queued", started_at=None)
