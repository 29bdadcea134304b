"""One try to start a queued run: it works out the demand, and then reserves GPUs or posts the job's ticket."""

from dataclasses import replace
from functools import partial

from msgspec import Struct, structs

from launcher.backends.local.admission import Admission, ticket_for
from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.monitor.share_watch import first_limits
from launcher.backends.local.supervisor.next_run import LiveCompute, observe, without_stacking
from launcher.backends.local.supervisor.wait_limit import WaitLimit
from launcher.errors import Exit, TransientError
from launcher.job import Port
from launcher.placement import Demand, Placement
from launcher.placement.capacity import Occupancy
from launcher.placement.estimates import MAX_OBSERVATIONS, Observation, Timing, estimate_seconds
from launcher.placement.pool import check_user_limit, within_site_limit
from launcher.plan import Plan
from launcher.plan.ports import choose_ports
from launcher.runs.record import ATTEMPT_PHASES, Record
from launcher.runtime.request import request_for
from launcher.scheduling.allocator import Allocation, busy_error
from launcher.scheduling.model import Ticket

_TO_GIVE_WAY_S = 300.0
"""Beyond its `--wait`, a job that has been given the room of others waits so long for them to leave."""


class StartTry(Struct):
    """What a try's thread needs to know, and what it shares with the loop."""

    admission: Admission
    root: Record
    run: Record
    runs: list[Record]
    """All of the job's, where it shares cards."""
    queued: int
    alike: int
    """Those of the queued runs that ask for the same as this one."""
    under_way: int
    live: LiveCompute
    last_ticket: Ticket | None
    """It holds what the job has earned by waiting."""
    timings: list[Timing] | None
    """Of earlier jobs; None until a thread has read the history."""
    own_timings: list[Timing]
    may_start: bool
    expired: WaitLimit | None
    is_abandoned: bool = False
    is_creating: bool = False
    earlier: list[Observation] = []
    """From the history, once the thread has read it."""
    avoids_own_runs: bool = False
    """Some cards are left out for the compute of the job's other runs, of which no watcher knows."""
    other_names_ran: bool = False
    """`memory: auto` knows nothing, although the job's file has run before."""
    ports: tuple[Port, ...] = ()
    """Those of the container that the thread has created."""
    warnings: list[str] = []
    """The engine's, about that container."""
    plan: Plan | None = None
    """That container's."""
    timeout: float | None = None
    """The run's time limit under the site's present rules."""


class Waiting(Struct, frozen=True):
    """The run must wait for the host, with a ticket."""

    ticket: Ticket
    reason: str | None
    """None during a pause."""
    cards: list[str]
    is_posted: bool
    is_watched: bool
    awaits_victims: bool = False


class Deferred(Struct, frozen=True):
    """The run must wait for the job's own runs, so its ticket only shows the backlog."""

    waiting_for: str | None = None
    """None if it is just that as many run as may."""
    is_brief: bool = False
    has_ticket: bool = False


def try_to_start(context: Context, try_: StartTry, interactive: bool) -> Allocation | Waiting | Deferred:
    """In a thread: reserve GPUs for the run, or post the job's ticket, or withdraw it."""
    allocator, queue_dir = context.allocator, context.allocator.queue_dir
    wanted = _demand_and_count(context, try_)
    if isinstance(wanted, Deferred):
        return defer(context, try_, wanted)
    if wanted[0].count:
        check_user_limit(wanted[0], try_.admission.host.cards(wanted[0].pool), allocator.settings())
    ticket = _ticket(context, try_, *wanted).with_standing_of(try_.last_ticket)
    if not try_.may_start:
        return Waiting(ticket, None, [], queue_dir.post(ticket), is_watched=False)
    result = allocator.reserve(ticket, partial(_create, context, try_, ticket, interactive))
    if isinstance(result, Allocation):
        return result
    decision, occupancy = result
    if try_.expired and not (decision.awaited and occupancy.at < try_.expired.ends_at + _TO_GIVE_WAY_S):
        raise busy_error(decision, occupancy, try_.expired.waited)
    ticket, cards = decision.renewed_ticket(occupancy.at), occupancy.describe(ticket.demand.pool)
    is_watched = try_.admission.sees_gpus or queue_dir.is_watched()
    return Waiting(ticket, decision.reason, cards, queue_dir.post(ticket), is_watched, bool(decision.awaited))


def defer(context: Context, try_: StartTry, deferred: Deferred) -> Deferred:
    """In a thread: post a ticket that asks for nothing, and shows the other users what is to come."""
    parallel = try_.root.job.parallel
    why = deferred.waiting_for or "its own runs" + f", since `parallel` is {parallel}" * bool(parallel)
    ticket = replace(_ticket(context, try_, try_.admission.demand, 0), waiting_for=f"waiting for {why}")
    context.allocator.queue_dir.post(ticket)
    return structs.replace(deferred, has_ticket=True)


def withdraw(context: Context, job_id: str) -> Deferred:
    """In a thread: withdraw the ticket of a job that has no queued run."""
    context.allocator.queue_dir.withdraw(job_id)
    return Deferred()


def _ticket(context: Context, try_: StartTry, demand: Demand, runs: int) -> Ticket:
    if try_.timings is None:
        try_.timings = context.workspace.timings(try_.root.job)
    try_.timeout = within_site_limit(try_.run.job.timeout, context.allocator.settings())
    job = replace(try_.run.job, timeout=try_.timeout)
    expected_s = estimate_seconds(try_.run.parameters, job.args, [*try_.own_timings, *try_.timings][:MAX_OBSERVATIONS])
    return replace(ticket_for(try_.root, demand, runs, job), expected_s=expected_s, backlog=try_.queued)


def _demand_and_count(context: Context, try_: StartTry) -> tuple[Demand, int] | Deferred:
    """Return the run's demand, and how many runs would start now if there were room."""
    admission, job = try_.admission, try_.root.job
    try_.earlier = context.workspace.observations(job) if admission.shares_cards else []
    observations = [*try_.earlier, *observe(try_.runs, try_.live)]
    demand = try_.run.retry_demand or admission.demand_given(try_.run.parameters, observations)

    count = try_.alike
    if admission.learns_share and demand.share_mib is None and not any(run.state == "succeeded" for run in try_.runs):
        count = min(count, 1 - try_.under_way)  # The first run measures for the rest.
        try_.other_names_ran = not try_.earlier and context.workspace.has_run_under_other_name(job)
    elif job.parallel or not (demand.count or demand.cpus):
        count = min(count, (job.parallel or context.allocator.runtime.info.cpus) - try_.under_way)
    elif demand.share_mib and try_.under_way:
        under_way = [run for run in try_.runs if run.phase in ATTEMPT_PHASES]
        if (apart := without_stacking(demand, under_way, observations, try_.live)).pool != demand.pool:
            demand, count = apart, min(count, len(apart.pool) // demand.count)
            try_.avoids_own_runs = True
            if not count:
                return _for_compute(demand.busy_percent, try_.live)
    return (demand, count) if count > 0 else Deferred()


def _for_compute(busy_percent: int | None, live: LiveCompute) -> Deferred:
    if busy_percent is None and not live.is_obscured:
        return Deferred("its first runs to show how busy they keep a GPU", is_brief=True)
    why = "theirs are busy" if busy_percent is None else "each keeps a GPU busy"
    return Deferred(f"a GPU without another of its runs, since {why}; `parallel` would stack them")


def _create(
    context: Context, try_: StartTry, ticket: Ticket, interactive: bool, placement: Placement, occupancy: Occupancy
) -> str:
    # Set before the check, as the loop sets its flag before it reads this: one of the two sees the other.
    try_.is_creating = True
    if try_.is_abandoned:
        raise TransientError(Exit.TERMINATED, "cancelled", f"{try_.run.id} no longer waits")
    # A port is taken only at the start, so another run that is about to start may have chosen the same number.
    try_.ports = choose_ports(try_.run.job, keep_numbers=not (try_.under_way or try_.run.false_starts))
    run, admission, workspace = try_.run, try_.admission, context.workspace
    runtime, now = context.allocator.runtime, context.loop.clock.time()
    plan = replace(admission.plan(run, replace(run.job, timeout=try_.timeout)), ports=try_.ports)
    workspace.claim_mount_points(run.job)
    traits = runtime.traits()
    # The kernel may have refused the overlay of a container that did not start.
    may_overlay = traits.has_overlay_volumes and not run.false_starts
    try_.plan = plan = workspace.files.place(run, plan, admission.image_env, may_overlay)
    if admission.has_guard:
        workspace.guard_folder(run.id).publish(first_limits(placement, occupancy), context.loop.clock.time())
    attempt, cards = run.attempts + 1, occupancy.host.cards(placement.gpus)
    request = request_for(
        plan, placement, traits, attempt, now, interactive, ticket.expected_s, cards, workspace.from_files
    )
    if admission.image and not interactive:
        request = request.recording_its_ending(admission.image.entrypoint, admission.image.stop_signal)
    return runtime.create(request, try_.warnings.append)
