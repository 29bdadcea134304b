"""A dry run: the request that a run would submit now."""

from dataclasses import replace
from pathlib import Path

from launcher.engine import images
from launcher.engine.request import request_for
from launcher.errors import folder_error
from launcher.placement import Placement
from launcher.placement.capacity import Occupancy
from launcher.placement.choice import earmark
from launcher.runs.record import names_of
from launcher.runs.submission import Preview, Submission, draft_record
from launcher.scheduling.policy import Decision
from launcher.supervisor.admission import admit


def dry_run(submission: Submission) -> Preview:
    admission = admit(submission)
    engine, settings = admission.desk.engine, submission.settings
    # No time limit: its label would hold a deadline that has passed by the time the line is pasted.
    job = replace(next(submission.job.runs()), timeout=None)
    output = submission.output or str(Path(settings.state_dir, "dry-run"))
    record = replace(draft_record(submission), job=job, code_dir=job.code, output_dir=output)
    turn, occupancy = admission.desk.turn(admission.ticket(record, admission.first_demand()))
    placement = turn.placements[0] if turn.placements else _awaited(turn, occupancy)

    image = admission.image_name
    layer = images.pip_layer_name(admission.image, job.pip) if job.pip and admission.image else None
    if layer and images.find(engine, layer):
        image = layer
    plan = replace(admission.plan(record), image=image)
    try:
        plan.create_folders()
    except OSError as error:
        raise folder_error(error) from None
    request = request_for(engine, plan, placement, attempt=1)

    notes = [
        not turn.placements and f"a run would wait for these cards: {turn.reason}",
        admission.image is None and f"a run would first fetch {image}",
        job.pip and image != layer and "a run would first install the `pip` packages, and use that image",
        job.prepare and "a run would first see to `prepare`",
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
            *admission.warnings,
            *admission.card_warnings(placement.gpus),
            *(note for note in notes if note),
        ),
    )


def _awaited(turn: Decision, occupancy: Occupancy) -> Placement:
    demand = turn.ticket.demand
    fallback = Placement(demand.pool[: demand.count], demand.share_mib, tuple(range(demand.cpus)), demand.ram_mib)
    return earmark(demand, None, occupancy.now(), occupancy.once_jobs_end()) or fallback
