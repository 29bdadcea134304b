"""Taking over the containers of a supervisor that has died."""

import os
from dataclasses import replace

from launcher.engine import ledger
from launcher.engine.container import Container
from launcher.host import Host
from launcher.placement import Demand, Reservation
from launcher.runs import outcome
from launcher.runs.log import LogReader, Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import names_of
from launcher.scheduling.allocator import Allocator
from launcher.supervisor.attempt import Attempt
from launcher.supervisor.inbox import Inbox
from launcher.supervisor.journal import Journal
from launcher.supervisor.loop import Loop
from launcher.supervisor.usage import Usage


def adopt(loop: Loop, desk: Allocator, journal: Journal, inbox: Inbox) -> None:
    """When it returns, every run is either followed again or has its final record."""
    latest = {each.id: each for each in sorted(ledger.containers(desk.engine), key=lambda each: each.created)}
    host = desk.driver.read() if desk.driver else Host()
    exited = []
    for run in journal.runs:
        found = latest.get(run.id)
        if not run.active:
            continue
        if found and not (found.state == "created" and ledger.remove_unstarted(desk.engine, found.container)):
            loop.running.attempts[run.id] = _resume(found, host, desk, journal, inbox)
            exited += [loop.running.attempts[run.id]] * (found.state in ("exited", "dead"))
        elif stopping := run.stopping or journal.root.stopping:
            journal.put(outcome.stopped(run, stopping))
        else:
            gone = "while it waited" if run.state == "queued" else "and its container is gone"
            journal.put(outcome.lost(run, f"its supervisor was killed {gone}"))
    for attempt in exited:
        attempt.done.wait()
    loop.step(rung=False)


def _resume(found: Reservation, host: Host, desk: Allocator, journal: Journal, inbox: Inbox) -> Attempt:
    run, placement = journal[found.id], found.placement
    log_file = RunFolder(desk.settings.state_dir, run.id).log
    logged_until = os.path.getmtime(log_file) if log_file.exists() else 0.0

    usage = Usage(found.container, placement.gpus, host, desk.settings.idle_threshold)
    usage.resume(run.peak_gpu_memory_mib)
    attempt = Attempt(Container(desk.engine, found.container), Demand(), placement, usage, journal.log_of(run.id))
    for stream, data in LogReader(log_file).frames():
        if stream <= Stream.STDERR:
            attempt.excerpt.add(data)
    gpus = run.gpus or names_of(usage.gpus)
    started_at = run.started_at or found.created
    journal.put(
        replace(
            run,
            state="running",
            attempts=run.attempts or 1,
            gpus=gpus,
            started_at=started_at,
            waiting_for=None,
        )
    )
    journal.warn(run.id, ["its supervisor was killed and another took over; the log may miss or repeat a few lines"])
    attempt.resume(started_at, logged_until, inbox.wake)
    return attempt
