"""Whether a job can ever run on this host, settled before anything is pulled or recorded."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from launcher.compat import Verdict, judge
from launcher.engine import Engine, images
from launcher.engine.images import Image
from launcher.engine.paths import on_engine
from launcher.errors import Exit, LaunchError
from launcher.host import Host
from launcher.host.nvml import Driver, driver_if_sound
from launcher.host.users import caller
from launcher.job import Job
from launcher.job.advice import file_warnings
from launcher.placement import Demand
from launcher.placement.capacity import Occupancy
from launcher.placement.learning import share_for, with_share
from launcher.placement.pool import check_machine, demand_for
from launcher.plan import Plan, make_plan
from launcher.plan.advice import device_warnings
from launcher.runs.record import Record
from launcher.runs.store import History
from launcher.runs.submission import Submission
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.policy import Decision, Ticket
from launcher.scheduling.queue_dir import QueueDir


@dataclass(frozen=True)
class Admission:
    submission: Submission
    desk: Allocator
    host: Host
    image_name: str
    image: Image | None
    """None until it is pulled."""
    demand: Demand
    sees_gpus: bool
    verdict: Verdict | None = None

    @property
    def cpu_fallback(self) -> bool:
        return self.submission.job.gpus.count != 0 and self.host.driver is None

    @property
    def warnings(self) -> list[str]:
        job, board = self.submission.job, self.desk.board
        found = [*file_warnings(job), *device_warnings(job, self.demand.count)]
        if self.cpu_fallback:
            found.append(f"this host has no NVIDIA GPU, so the job runs on the CPU, in {self.image_name}")
        if self.verdict:
            found += self.verdict.warnings
            found += [f"{each.gpu} is left out: {each.reason}" for each in self.verdict.gpus if not each.ok]
        if board.problem:
            found.append(f"{board.problem}, so the job has no place in the queue; reservations still hold")
        return found

    def card_warnings(self, uuids: tuple[str, ...]) -> list[str]:
        cards = self.verdict.gpus if self.verdict else ()
        return [each.warning for each in cards if each.warning and each.gpu.uuid in uuids]

    def with_image(self, image: Image | None) -> Admission:
        """Judged again, now by what the image says of itself."""
        job, settings = self.submission.job, self.submission.settings
        demand, verdict = Demand(), None
        if self.host.driver is not None:
            verdict = judge(self.image_name, image.env if image else None, self.host)
            if self.submission.skip_compat:
                verdict = verdict.overridden()
            demand = demand_for(job, self.host, verdict, settings, os.environ.get("CUDA_VISIBLE_DEVICES"))
        demand = replace(demand, cpus=job.cpus or 0, ram_mib=job.ram_mib or 0)
        return replace(self, image=image, demand=demand, verdict=verdict)

    def first_demand(self) -> Demand:
        """For a first attempt. With `memory: auto`, whole cards until a run has been measured."""
        job = self.submission.job
        learns = job.gpus.memory_mib == "auto" and self.demand.count
        peak = History(self.submission.settings.state_dir).peak_mib(job) if learns else None
        return with_share(self.demand, self.host, share_for(peak)) if peak else self.demand

    def ticket(self, record: Record, demand: Demand, runs: int = 1) -> Ticket:
        return Ticket(record.id, record.name, caller(), record.submitted_at, demand, record.job.priority, runs)

    def plan(self, run: Record, job: Job | None = None) -> Plan:
        return make_plan(
            job or run.job,
            self.submission.settings,
            run_id=run.id,
            image=self.image.id if self.image else self.image_name,
            gpu_count=self.demand.count,
            code_dir=run.code_dir,
            output_dir=run.output_dir,
        )


def admit(submission: Submission) -> Admission:
    job, settings = submission.job, submission.settings
    if job.nodes > 1:
        message = f"{job.file}: nodes: {job.nodes} needs a cluster"
        raise LaunchError(Exit.JOB_FILE, "job_file", message, "Run it with --on slurm, or --set nodes=1.")
    # Who competes for cores or RAM must know which GPU jobs wait for them too.
    driver = Driver() if job.gpus.count else driver_if_sound() if job.cpus or job.ram_mib else None
    seen = driver.read() if driver else Host()
    host = seen if job.gpus.count else Host()
    image_name = _image_for(submission, host)

    engine = Engine()
    engine.require_local()
    check_machine(job, engine.cpus, engine.ram_mib)
    for path in (job.code, settings.state_dir, settings.data_dir, *(mount.source for mount in job.mounts)):
        on_engine(engine, path)
    desk = Allocator(engine, driver, QueueDir(settings.host_dir), settings)
    admission = Admission(submission, desk, host, image_name, None, Demand(), sees_gpus=seen.driver is not None)
    return admission.with_image(images.find(engine, image_name))


def refuse_if_busy(admission: Admission, record: Record) -> None:
    """Under --no-wait, say so before a pull of many gigabytes, and before --detach has returned."""
    if admission.submission.wait == 0 and not admission.submission.after:
        turn, occupancy = admission.desk.turn(admission.ticket(record, admission.first_demand()))
        if not turn.placements:
            raise busy_error(turn, occupancy, "now")


def busy_error(turn: Decision, occupancy: Occupancy, waited: str) -> LaunchError:
    demand = turn.ticket.demand
    why = "running jobs hold it" if turn.earmarks else turn.reason
    lines = [f"no room for {demand} {waited}: {why}", *occupancy.describe(demand.pool)]
    return LaunchError(Exit.BUSY, "busy", "\n".join(lines), "Try later, or allow more time with --wait.")


def _image_for(submission: Submission, host: Host) -> str:
    job = submission.job
    if job.gpus.count == 0 or host.driver is not None:
        return job.image
    if job.cpu_fallback and not submission.require_gpu:
        return job.cpu_fallback
    hint = f"Run it on a GPU machine, or allow the CPU with `cpu_fallback: {images.CPU_IMAGE}`."
    if submission.require_gpu:
        hint = "Run it on a GPU machine: --require-gpu forbids the CPU."
    raise LaunchError(Exit.UNFIT, "no_gpu", f"{job.name} needs a GPU, and this host has no NVIDIA GPU", hint)
