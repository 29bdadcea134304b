"""Works out the request that a run would submit now."""

from pathlib import Path

from launcher.backends.local.admission import Admission, admit, queue_warnings, ticket_for
from launcher.errors import LaunchError, folder_error, suppress_and_log
from launcher.images.job_image import pip_recipe
from launcher.job.env_file import read_for_run
from launcher.placement import Demand, Placement
from launcher.placement.capacity import Occupancy
from launcher.placement.choice import choose_hold
from launcher.plan.folders import claim_mount_points, create_folders, release_mount_points
from launcher.plan.ports import choose_ports
from launcher.runs.files.run_files import RunFiles
from launcher.runs.paths import RunFolder, make_host_state
from launcher.runs.record import Record, names_of
from launcher.runs.store import History
from launcher.runs.submission import Preview, Submission, draft_record, submission_warnings
from launcher.runtime.docker import Runtime
from launcher.runtime.request import request_for
from launcher.values import replace

_JOBS_TO_LOOK_AT = 100


def dry_run(submission: Submission) -> Preview:
    """Return the request for the job's first run, on the cards that it would get or wait for."""
    admission, allocator = admit(submission)
    runtime, settings = allocator.runtime, submission.settings
    # No time limit: its label would hold a deadline that has passed by the time the line is pasted.
    job = replace(next(submission.job.runs()), timeout=None)
    output = submission.output or str(Path(settings.state_dir, "dry-run"))
    record = replace(draft_record(submission), job=job, output_dir=output)
    earlier = []
    with suppress_and_log("look up the job's earlier runs", LaunchError):
        earlier = History(settings.state_dir).observations(job) if admission.shares_cards else []
    demand = admission.demand_given(job.parameters, earlier)
    occupancy = allocator.snapshot()
    decision = allocator.decide(ticket_for(record, demand), occupancy)
    placement = [*decision.placements, *decision.awaited, _awaited(demand, occupancy)][0]

    image, steps = _image(admission, record, runtime)
    plan = replace(admission.plan(record), ports=choose_ports(job))
    try:
        make_host_state(settings.state_dir)
        files = RunFiles(record, RunFolder(str(Path(settings.state_dir, "dry-run-files")), "latest"))
        plan = replace(files.with_home_and_guard(plan, admission.image_env), image=image)
        if admission.has_guard:  # Without a supervisor it has no limits, so it leaves the job alone.
            files.guard.publish([], now=0)
        claim_mount_points(job, record.id)
        create_folders(plan)
        release_mount_points(job, record.id, runtime.mounted_paths() if job.workspace_folder else set())
    except OSError as error:
        raise folder_error(error) from None
    cards, from_files = occupancy.host.cards(placement.gpus), read_for_run(job) if job.env_file else None
    request = request_for(plan, placement, runtime.traits(), 1, record.submitted_at, False, None, cards, from_files)

    notes = [
        not decision.placements and f"a run would wait for these cards: {decision.reason}",
        *steps,
        job.prepare and "a run would first run `prepare`, unless that is done",
        request.from_files
        and not request.from_files.suits_docker
        and "`docker run --env-file` would misread env_file, so the line takes its variables from your shell; first "
        f"export {', '.join(request.from_files.values)}",
        (job.snapshot or submission.runs) and not job.in_place and "a run would get a view of the project",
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


def _image(admission: Admission, record: Record, runtime: Runtime) -> tuple[str, list[str]]:
    """Return the nearest image to the job's that has a name by now, and what a run would have to do first."""
    name, found, steps = admission.image_name, admission.image, []
    if admission.builds_image:
        with suppress_and_log("look up the job's latest image", LaunchError):
            latest = History(admission.settings.state_dir).newest_first(_JOBS_TO_LOOK_AT)
            built = (each for each in latest if each.job.build == record.job.build and each.image in each.built_images)
            name = next((each.image for each in built), name)
        found = runtime.find_image(name)
        steps.append(f"a run would first build {name}{' again, if its files have changed' if found else ''}")
    elif found is None:
        steps.append(f"a run would first fetch {name}")
    if record.job.pip:
        if found and runtime.find_image(layer := pip_recipe(record, found, admission.host).name):
            return layer, steps
        steps.append("a run would first install the `pip` packages, and use that image")
    return name, steps


def _awaited(demand: Demand, occupancy: Occupancy) -> Placement:
    fallback = Placement(
        demand.pool[: demand.count], demand.share_mib, occupancy.all_cores[: demand.cpus], demand.ram_mib
    )
    return choose_hold(demand, None, occupancy.now(), occupancy.once_jobs_end()) or fallback
