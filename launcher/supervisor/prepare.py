"""`prepare` in a container of its own."""

from dataclasses import replace

from launcher.diagnosis import Evidence, diagnose
from launcher.engine import ledger
from launcher.engine.container import Container, copy_output
from launcher.engine.request import request_for
from launcher.errors import Exit
from launcher.job import Job, Prepare
from launcher.placement import Placement
from launcher.plan.cache import prepare_once
from launcher.runs.log import Excerpt, Stream
from launcher.runs.record import Finding
from launcher.supervisor.admission import Admission
from launcher.supervisor.journal import Journal


def prepare(step: Prepare, admission: Admission, journal: Journal) -> None:
    engine, settings = admission.desk.engine, admission.submission.settings
    excerpt = Excerpt()

    def sink(stream: int, data: bytes) -> None:
        # Stdout is the job's alone, so that it reads the same whether or not this run did the preparing.
        journal.log.write(Stream.STDERR, data)
        excerpt.add(data)

    def run(job: Job, key: str) -> int:
        plan = replace(admission.plan(journal.root, job), id=f"prepare-{key}", name=f"prepare for {journal.id}")
        plan.create_folders()
        # We hold the lock, so one that is still there has lost its supervisor and must not go on writing.
        for leftover in ledger.containers(engine):
            if leftover.id == plan.id:
                ledger.remove(engine, leftover.container)
        request = replace(request_for(engine, plan, Placement(), attempt=1), ulimits={})
        container = Container(engine, request.create(engine))
        try:
            copy_output(container.start(), sink)
            ending = container.wait(sink)
        finally:
            container.remove()
        if ending is None or ending.started_at is None:
            return Exit.UNAVAILABLE
        evidence = Evidence(output=str(excerpt), exit_code=ending.code, data_dir=settings.data_dir)
        if ending.code and (found := diagnose(evidence)):
            journal.put(replace(journal.root, diagnosis=Finding(found.cause, found.hint)))
        return ending.code

    assert admission.image
    prepare_once(step, journal.root.job, admission.image.id, settings.data_dir, run, journal.log.say)


def is_preparing_for(run_id: str, name: str) -> bool:
    return name == f"prepare for {run_id}"
