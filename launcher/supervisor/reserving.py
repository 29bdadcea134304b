"""One try to start the job's next run: work out its demand, and then create its container or post the job's ticket."""

from collections.abc import Sequence

from msgspec import Struct

from launcher.backends.local.admission import Admission, resources_of, ticket_for
from launcher.errors import Exit, TransientError
from launcher.job import Job
from launcher.placement import Placement
from launcher.placement.capacity import Occupancy
from launcher.placement.estimates import Timing, estimate_seconds
from launcher.placement.pool import check_user_limit, within_site_limit
from launcher.plan import Plan
from launcher.plan.ports import choose_ports
from launcher.runs.record import ATTEMPT_PHASES, Phase, Record
from launcher.runs.submission import with_draw
from launcher.runtime.request import request_for
from launcher.scheduling import fail_fast, next_run
from launcher.scheduling.allocator import Allocation, Allocator, busy_error
from launcher.scheduling.next_run import Deferred, LiveCompute, Turn, WaitLimit
from launcher.scheduling.tickets import Ticket
from launcher.shares.limits import first_limits
from launcher.supervisor.records import Records
from launcher.supervisor.search import Search
from launcher.supervisor.workspace import Workspace
from launcher.units import format_duration
from launcher.values import replace

_TO_GIVE_WAY_S = 300.0
"""Beyond its `--wait`, a job that has been given the room of others waits so long for them to leave."""


class Reserved(Struct, frozen=True):
    """A container that has been created for a run, as that run was when the try began."""

    run: Record
    allocation: Allocation
    plan: Plan
    warnings: list[str]

    def is_for(self, run: Record) -> bool:
        """Tell whether the run still waits for this container. It may have been cancelled, held or updated."""
        draw = {name: self.run.parameters[name] for name in run.job.ranges}
        return run.phase is Phase.QUEUED and (run if run.is_drawn else with_draw(run, draw)).job == self.run.job


class Waiting(Struct, frozen=True):
    """The run must wait for the host, with a ticket."""

    ticket: Ticket
    reason: str | None
    """None during a pause."""
    cards: list[str]
    is_posted: bool
    is_watched: bool = False
    awaits_victims: bool = False
    avoids_own_runs: bool = False
    """Some cards are left out for the compute of the job's other runs, of which no watcher knows."""


class Reserver:
    """Owns the job's ticket. Its methods block, and only one thread at a time calls them."""

    def __init__(
        self, records: Records, workspace: Workspace, allocator: Allocator, search: Search, interactive: bool
    ) -> None:
        self.may_have_ticket = False
        self.is_creating = self.has_created = False
        self.other_names_ran = False
        """`memory: auto` knows nothing, although the job's file has run before."""
        self._records = records
        self._workspace = workspace
        self._allocator = allocator
        self._search = search
        self._interactive = interactive
        self._run_id: str | None = None
        self._last_ticket: Ticket | None = None
        """It holds what the job has earned by waiting."""
        self._timings: list[Timing] | None = None

    def is_run_queued(self) -> bool:
        """Tell whether the run of the latest try still waits for GPUs."""
        return self._run_id is not None and self._records[self._run_id].phase is Phase.QUEUED

    def withdraw(self) -> None:
        """Withdraw the ticket of a job that has no queued run."""
        self._allocator.queue_dir.withdraw(self._records.id)
        self.may_have_ticket, self._last_ticket = False, None

    def try_next(
        self,
        admission: Admission,
        runs: Sequence[Record],
        live: LiveCompute,
        is_paused: bool,
        expired: WaitLimit | None,
    ) -> Reserved | Waiting | Deferred:
        """Create the container for the next of the queued runs, or post a ticket that says what the job waits for."""
        allocator, queue_dir, root = self._allocator, self._allocator.queue_dir, self._records.root
        alike = fail_fast.most_telling_first(root.job, next_run.first_in_line(runs), runs)
        self._run_id, self.may_have_ticket, self.is_creating = alike[0].id, True, False
        if root.recovery and resources_of(alike[0].job) != resources_of(admission.job):  # It has been updated.
            admission = replace(admission, job=alike[0].job, settings=root.recovery.settings).with_image(
                admission.image
            )
        turn = self._whose_turn(admission, root, alike, runs, live)
        if isinstance(turn, Deferred):
            why = turn.waiting_for or "its own runs" + (
                f", since `parallel` is {root.job.parallel}" if root.job.parallel else ""
            )
            backlog = self._ticket(root, Turn(alike[0], admission.demand, 0), runs)
            queue_dir.post(replace(backlog, waiting_for=f"waiting for {why}"))
            self._last_ticket = None
            return turn

        self._run_id = turn.run.id
        if turn.demand.count:
            check_user_limit(turn.demand, admission.host.cards(turn.demand.pool), allocator.settings())
        ticket = self._ticket(root, turn, runs).with_standing_of(self._last_ticket)
        if is_paused:
            self._last_ticket = ticket
            return Waiting(ticket, None, [], queue_dir.post(ticket))
        plans, warnings = list[Plan](), list[str]()

        def create(placement: Placement, occupancy: Occupancy) -> str:
            # Set before the check, as the loop ends the run before it reads this: one of the two sees the other.
            self.is_creating = self.has_created = True
            if not self.is_run_queued():
                raise TransientError(Exit.TERMINATED, "cancelled", f"{turn.run.id} no longer waits")
            plans.append(self._plan(admission, turn.run, is_alone=not any(run.phase in ATTEMPT_PHASES for run in runs)))
            return self._create(admission, turn.run, plans[-1], ticket, placement, occupancy, warnings)

        result = allocator.reserve(ticket, create)
        if isinstance(result, Allocation):
            # A sweep keeps its ticket from one start to the next.
            self.may_have_ticket, self._last_ticket = ticket.backlog > 1, None
            if (timeout := plans[-1].job.timeout) != turn.run.job.timeout:
                warnings.append(f"its time limit is the site's max_timeout, now {format_duration(timeout or 0)}")
            return Reserved(turn.run, result, plans[-1], [*admission.card_warnings(result.placement.gpus), *warnings])
        decision, occupancy = result
        if expired and not (decision.awaited and occupancy.at < expired.ends_at + _TO_GIVE_WAY_S):
            raise busy_error(decision, occupancy, expired.waited)
        self._last_ticket = ticket = decision.renewed_ticket(occupancy.at)
        return Waiting(
            ticket,
            decision.reason,
            occupancy.describe(ticket.demand.pool),
            queue_dir.post(ticket),
            is_watched=admission.sees_gpus or queue_dir.is_watched(),
            awaits_victims=bool(decision.awaited),
            avoids_own_runs=turn.avoids_own_runs,
        )

    def _whose_turn(
        self, admission: Admission, root: Record, alike: Sequence[Record], runs: Sequence[Record], live: LiveCompute
    ) -> Turn | Deferred:
        earlier = self._workspace.observations(root.job) if admission.shares_cards else []
        observations = [*earlier, *next_run.observe(runs, live)] if admission.shares_cards else []
        run = next_run.first_ready(alike, runs, earlier, self._records.now()) if admission.learns_share else alike[0]
        if run is None:
            return next_run.FOR_A_MEASUREMENT
        run = run if run.is_drawn else self._search.drawn(run, runs)
        turn = Turn(run, run.retry_demand or admission.demand_given(run.parameters, observations), len(alike))
        if admission.learns_share and turn.demand.share_mib is None and all(each.state != "succeeded" for each in runs):
            self.other_names_ran = not earlier and self._workspace.has_run_under_other_name(root.job)
            return next_run.at_most(turn, 1, runs)  # The first run measures for the rest.
        if root.job.parallel or not (turn.demand.count or turn.demand.cpus):
            return next_run.at_most(turn, root.job.parallel or self._allocator.runtime.info.cpus, runs)
        return next_run.without_stacking(turn, runs, observations, live)

    def _ticket(self, root: Record, turn: Turn, runs: Sequence[Record]) -> Ticket:
        if self._timings is None:
            self._timings = self._workspace.timings(root.job)
        job = self._within_site_limit(turn.run.job)
        expected_s = estimate_seconds(turn.run.parameters, job.args, next_run.timings(runs, self._timings))
        backlog = sum(run.phase is Phase.QUEUED for run in runs)
        return replace(ticket_for(root, turn.demand, turn.count, job), expected_s=expected_s, backlog=backlog)

    def _plan(self, admission: Admission, run: Record, is_alone: bool) -> Plan:
        # A port is taken only at the start, so another run that is about to start may have chosen the same number.
        ports = choose_ports(run.job, keep_numbers=is_alone and not run.false_starts)
        plan = replace(admission.plan(run, self._within_site_limit(run.job)), ports=ports)
        self._workspace.claim_mount_points(run.job)
        # The kernel may have refused the overlay of a container that did not start.
        may_overlay = self._allocator.runtime.traits().has_overlay_volumes and not run.false_starts
        return self._workspace.files.place(run, plan, admission.image_env, may_overlay)

    def _create(
        self,
        admission: Admission,
        run: Record,
        plan: Plan,
        ticket: Ticket,
        placement: Placement,
        occupancy: Occupancy,
        warnings: list[str],
    ) -> str:
        runtime, now, cards = self._allocator.runtime, self._records.now(), occupancy.host.cards(placement.gpus)
        if admission.has_guard:
            self._workspace.guard_folder(run.id).publish(first_limits(placement, occupancy), now)
        request = request_for(
            plan,
            placement,
            runtime.traits(),
            run.attempts + 1,
            now,
            self._interactive,
            ticket.expected_s,
            cards,
            self._workspace.from_files,
        )
        if admission.image and plan.job.session != "shell":
            request = request.recording_its_ending(admission.image.entrypoint, admission.image.stop_signal)
        return runtime.create(request, warnings.append)

    def _within_site_limit(self, job: Job) -> Job:
        return replace(job, timeout=within_site_limit(job.timeout, self._allocator.settings()))
