"""Carries out the requests to cancel, hold, release, update, suspend and resume. Any of them may come twice."""

import asyncio
import os
from asyncio import to_thread
from collections.abc import Iterable, Mapping, Sequence

from launcher.backends.local.admission import Admission, admit_again
from launcher.errors import LaunchError, as_launch_error, usage_error
from launcher.host.identity import user_name
from launcher.placement.pool import check_machine
from launcher.runs import events as ev
from launcher.runs.record import WAITING_PHASES, HoldReason, Phase, Record, StopReason
from launcher.runs.requests import HELD_BY_USER, Request, affected, resubmit_hint
from launcher.scheduling.allocator import Allocator
from launcher.supervisor.preparation import Preparation
from launcher.supervisor.queueing import Queue, TicketKeeper
from launcher.supervisor.records import Records
from launcher.supervisor.suspension import Suspender
from launcher.supervisor.tasks import Wakeup, beside, log_errors, start_task
from launcher.supervisor.workspace import Workspace
from launcher.values import replace


class Requests:
    """Reads the job's requests whenever it is woken. A cancel stands until the job ends, and the rest are answered."""

    def __init__(
        self,
        records: Records,
        workspace: Workspace,
        allocator: Allocator,
        tickets: TicketKeeper,
        queue: Queue,
        preparation: Preparation,
        suspenders: Mapping[str, Suspender],
    ) -> None:
        self._records = records
        self._workspace = workspace
        self._allocator = allocator
        self._tickets = tickets
        self._queue = queue
        self._preparation = preparation
        self._suspenders = suspenders
        self._taken: set[str] = set()
        self._signalled: asyncio.Queue[Request] = asyncio.Queue()
        self._due = Wakeup()

    def wake(self) -> None:
        """Have the requests read soon."""
        self._due.set()

    def add(self, request: Request) -> None:
        """Take a request to cancel that has come as a signal, or as the end of a tied job's viewer."""
        self._signalled.put_nowait(request)

    async def run(self) -> None:
        """Serve requests for as long as the supervisor lives."""
        with self._tickets.waking(self._due), beside(self._obey_signals()):
            while True:
                await self._due.sleep()
                await self.check()

    async def check(self) -> None:
        """Read the requests, obey those to cancel, and begin with the others."""
        requests = {}
        with log_errors("read the requests"):
            requests = await to_thread(self.read)
        self.cancel(requests.values())
        for name, request in requests.items():
            if not request.stop and name not in self._taken:
                self._taken.add(name)
                start_task(self._answer(name, request))

    def read(self) -> dict[str, Request]:
        """In a thread: return the requests by name. Other users cannot write to the job's folder."""
        requests = self._workspace.requests()
        for run_id, uid, at, why in self._allocator.queue_dir.cancel_requests():
            note = f"cancelled by {user_name(uid)}" + (f": {why}" if why else "") if why or uid != os.getuid() else ""
            requests[f"{run_id} {uid}"] = Request.to_cancel(run_id, StopReason.CANCELLED, at, note=note)
        return {name: request for name, request in requests.items() if request.run_id in self._records}

    def cancel(self, requests: Iterable[Request]) -> None:
        """Obey those of the requests that are to cancel, the oldest first."""
        records, stops = self._records, [(each.stop, each) for each in requests if each.stop]
        for stop, request in sorted(stops, key=lambda each: each[0].at):
            target = records[request.run_id]
            if request.note and target.active and not target.stopping:
                records.warn(target.id, [request.note])
            for run in [target, *(records.runs if target.is_sweep else ())] if target.active else ():
                if run.active and (not run.stopping or (stop.force and not run.is_stop_forced)):
                    records.apply(run.id, stop)

    async def _obey_signals(self) -> None:
        """These must not wait for a disk that hangs."""
        while True:
            self.cancel([await self._signalled.get()])

    async def _answer(self, name: str, request: Request) -> None:
        refusal = None
        try:
            await self._carry_out(request)
        except Exception as error:
            refusal = as_launch_error(error, self._workspace.folder.debug_log)
        await self._records.save()
        with log_errors("answer a request"):
            await to_thread(self._workspace.answer, name, refusal)

    async def _carry_out(self, request: Request) -> None:
        target = self._target(request)
        runs = affected(request, target)
        if request.action == "update":
            await self._update(request, target)
        elif request.action == "suspend":
            await self._suspend(target, runs)
        elif request.action == "resume":
            self._set_held(target.runs or (), False)
            for run in runs:
                self._suspenders[run.id].resume()
        else:
            self._set_held(target.runs_or_self, request.action == "hold")

    def _target(self, request: Request) -> Record:
        return self._records.whole if request.run_id == self._records.id else self._records[request.run_id]

    def _set_held(self, runs: Iterable[Record], is_held: bool) -> None:
        """A run that is under way goes on, and is held if it comes back to the queue."""
        for run in (self._records[each.id] for each in runs):
            if not run.active:
                continue
            self._records.update(run.id, is_held_by_user=is_held)
            if is_held and run.phase in WAITING_PHASES:
                self._records.apply(run.id, HELD_BY_USER)
            elif not is_held and run.hold_reason is HoldReason.USER:
                self._records.apply(run.id, ev.Released())
                if self._records[run.id].phase is Phase.PREPARING:
                    self._records.update(run.id, waiting_for=self._preparation.waiting_for)

    async def _suspend(self, target: Record, runs: Sequence[Record]) -> None:
        newly_held = [run for run in target.runs or () if not run.is_held_by_user]
        self._set_held(target.runs or (), True)  # Or a sweep's other runs would take the cards.
        errors = await asyncio.gather(*(self._suspenders[run.id].suspend("user") for run in runs))
        if all(errors):
            self._set_held(newly_held, False)
        for run, error in zip(runs, errors, strict=True):
            if error:
                hint = f"It runs on unharmed. {error.hint}".strip() if error.kind == "not_suspended" else error.hint
                raise LaunchError(error.exit_code, error.kind, f"cannot suspend {run.name} ({run.id}): {error}", hint)

    async def _update(self, request: Request, target: Record) -> None:
        records = self._records
        admission = await to_thread(self._admit, request, records.root, target)
        runs = affected(request, self._target(request))  # It may have started meanwhile.
        for each in {run.id: run for run in (records[target.id], *runs)}.values():
            records.update(each.id, job=request.updated(each.job))
            if {"gpus", "cpus", "ram"} & set(request.keys):
                records.update(each.id, retry_demand=None)
        if saved := records.root.recovery:
            demand = admission.demand if target.id == records.id else saved.demand
            records.update(records.id, recovery=replace(saved, settings=admission.settings, demand=demand))
        records.say(target.id, f"updated: {', '.join(request.keys)}")
        self._queue.wake()

    def _admit(self, request: Request, root: Record, target: Record) -> Admission:
        """In a thread: raise if the job could never run here after the update, under the site's present rules."""
        job, allocator = request.updated(target.job), self._allocator
        if bool(job.gpus.count) != bool(target.job.gpus.count):
            raise usage_error("an update cannot change whether the job uses a GPU at all", resubmit_hint(target.id))
        check_machine(job, allocator.runtime.info.cpus, allocator.runtime.info.ram_mib)
        assert root.recovery
        recovery = replace(root.recovery, settings=allocator.settings())
        return admit_again(replace(root, job=job, recovery=recovery), allocator)
