"""Works out the request that a run would submit now."""

from dataclasses import replace
from pathlib import Path

from launcher.backends.local.admission import admit, queue_warnings, ticket_for
from launcher.errors import folder_error
from launcher.guard import GuardFolder
from launcher.placement import Demand, Placement
from launcher.placement.capacity import Occupancy
from launcher.placement.choice import choose_hold
from launcher.plan.folders import create_folders
from launcher.runs.record import names_of
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission, draft_record, submission_warnings
from launcher.runtime import images
from launcher.runtime.request import request_for


def dry_run(submission: Submission) -> Preview:
    """Return the request for the job's first run, on the cards that it would get or wait for."""
    admission, allocator = admit(submission)
    runtime, settings = allocator.runtime, submission.settings
    # No time limit: its label would hold a deadline that has passed by the time the line is pasted.
    job = replace(next(submission.job.runs()), timeout=None)
    output = submission.output or str(Path(settings.state_dir, "dry-run"))
    record = replace(draft_record(submission), job=job, code_dir=job.code, output_dir=output)
    earlier = History(settings.state_dir).observations(job) if admission.shares_cards else []
    demand = admission.demand_given(job.parameters, earlier)
    occupancy = allocator.snapshot()
    decision = allocator.decide(ticket_for(record, demand), occupancy)
    placement = decision.placements[0] if decision.placements else _awaited(demand, occupancy)

    image = admission.image_name
    layer = images.pip_layer_name(admission.image, job.pip) if job.pip and admission.image else None
    if layer and runtime.find_image(layer):
        image = layer
    plan = replace(admission.plan(record), image=image)
    try:
        if admission.has_guard:  # Without a supervisor it has no limits, so it leaves the job alone.
            plan = admission.add_guard(plan, GuardFolder(Path(settings.state_dir, "dry-run-guard")), [], now=0)
        create_folders(plan)
    except OSError as error:
        raise folder_error(error) from None
    request = request_for(plan, placement, runtime.traits(), attempt=1, now=record.submitted_at)

    notes = [
        not decision.placements and f"a run would wait for these cards: {decision.reason}",
        admission.image is None and f"a run would first fetch {image}",
        job.pip and image != layer and "a run would first install the `pip` packages, and use that image",
        job.prepare and "a run would first run `prepare`, unless that is done",
        job.snapshot and "a run would mount a snapshot of the code",
        submission.runs and f"this is run 1 of {len(submission.runs)}",
    ]
    return Preview(
        image=image,
        command=plan.command,
        env=request.env,
        gpus=names_of(occupancy.host.cards(placement.gpus)),
        docker=tuple(request.docker_run()),
        warnings=(
            *submission_warnings(submission, demand.count),
            *admission.warnings(),
            *queue_warnings(allocator),
            *admission.card_warnings(placement.gpus),
            *(note for note in notes if note),
        ),
    )


def _awaited(demand: Demand, occupancy: Occupancy) -> Placement:
    fallback = Placement(demand.pool[: demand.count], demand.share_mib, tuple(range(demand.cpus)), demand.ram_mib)
    return choose_hold(demand, None, occupancy.now(), occupancy.once_jobs_end()) or fallback
