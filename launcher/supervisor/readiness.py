"""What must be there before a job may queue. None of it holds a GPU."""

import time
from dataclasses import replace

from launcher import supervisor
from launcher.engine import images
from launcher.host.locks import in_turn
from launcher.runs import outcome
from launcher.runs.paths import host_state
from launcher.runs.record import Record
from launcher.supervisor.admission import Admission
from launcher.supervisor.journal import Journal
from launcher.supervisor.prepare import prepare

_POLL = 0.5


def make_ready(admission: Admission, journal: Journal) -> Admission:
    """Returns the admission with the one image that every run and attempt will use."""
    submission, engine = admission.submission, admission.desk.engine
    job = submission.job
    locks = host_state(submission.settings.state_dir)

    def waiting_for(what: str | None) -> None:
        journal.put(replace(journal.root, waiting_for=what))
        journal.try_to_save()

    for other in submission.after:
        waiting_for(f"job {other}")
        _wait_for_success(other, admission, journal)

    image = images.find(engine, admission.image_name) if submission.after else admission.image
    if image is None:
        waiting_for(f"the image {admission.image_name}")
        image = images.obtain(engine, admission.image_name, journal.log)
    if image != admission.image:
        admission = admission.with_image(image)
        journal.warn(journal.id, admission.warnings)
    for record in {journal.id: journal.root, **{run.id: run for run in journal.runs}}.values():
        journal.put(replace(record, image_digest=image.digest))

    if job.pip:
        waiting_for("its packages")
        name = images.pip_layer_name(image, job.pip)
        with in_turn(locks / f"{name}.lock", lambda: journal.log.say("another job is installing these packages")):
            layer = images.find(engine, name) or images.build_pip_layer(engine, image, job.pip, journal.log)
        admission = replace(admission, image=layer)
    if job.prepare:
        waiting_for("prepare")
        prepare(job.prepare, admission, journal)
    journal.put(replace(journal.root, waiting_for=None))
    return admission


def _wait_for_success(other: str, admission: Admission, journal: Journal) -> None:
    def look() -> Record:
        return supervisor.current(other, admission.submission.settings, with_runs=False)

    if look().active:
        journal.log.say(f"waiting for job {other} to succeed")
    while (record := look()).active:
        time.sleep(_POLL)
    if error := outcome.skipping([record]):
        raise error
