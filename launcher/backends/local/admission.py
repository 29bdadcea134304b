"""Settles whether a job can ever run on this host, before anything is pulled or recorded."""

from __future__ import annotations

import os
from collections.abc import Sequence

from msgspec import Struct

from launcher.compat import Verdict, judge
from launcher.errors import Exit, LaunchError, TransientError
from launcher.host import Host
from launcher.host.gpu_reader import GpuReader
from launcher.images.names import checked_image_name
from launcher.job import Job
from launcher.placement import Demand
from launcher.placement.estimates import Observation, Parameters, estimate_busy, estimate_memory, share_for, with_share
from launcher.placement.pool import check_machine, demand_for, with_exclusions
from launcher.placement.reservation import longest_reservation_s
from launcher.plan import Plan, make_plan
from launcher.plan.ports import check_ports
from launcher.plan.run import CPU_IMAGE, fallback_image, fallback_warning
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record
from launcher.runs.submission import Submission
from launcher.runtime.docker import Runtime
from launcher.runtime.interface import LocalImage
from launcher.scheduling.allocator import Allocator
from launcher.scheduling.tickets import Ticket
from launcher.settings import Settings
from launcher.values import replace


class Admission(Struct, frozen=True):
    """A job that this host can run, with the image and the demand that it will run with."""

    job: Job
    settings: Settings
    skip_compat: bool
    visible_devices: str | None
    """The submitter's CUDA_VISIBLE_DEVICES."""
    host: Host
    """Without a driver if the job uses no GPU."""
    sees_gpus: bool
    """Whether this process can watch the GPUs for other waiters."""
    image_name: str
    image: LocalImage | None = None
    """None until it is pulled."""
    demand: Demand = Demand()
    verdict: Verdict | None = None

    @property
    def cpu_fallback(self) -> bool:
        """Whether the job asks for GPUs and runs without."""
        return self.job.gpus.count != 0 and self.host.driver is None

    @property
    def builds_image(self) -> bool:
        """Whether the job runs in the image of its Dockerfile."""
        return self.job.build is not None and not self.cpu_fallback

    @property
    def learns_share(self) -> bool:
        """Whether the job's share comes from its earlier runs."""
        return self.job.gpus.memory_mib == "auto" and self.demand.count > 0

    @property
    def shares_cards(self) -> bool:
        """Whether the job has a share or will learn one, so that it matters what its earlier runs have needed."""
        return self.learns_share or self.demand.share_mib is not None

    @property
    def image_env(self) -> dict[str, str]:
        """The image's variables, once it is here."""
        return self.image.env if self.image else {}

    @property
    def has_guard(self) -> bool:
        """Whether the guard holds the job's runs to a limit of GPU memory."""
        return self.job.guard and self.demand.count > 0

    def warnings(self) -> list[str]:
        """Return the warnings about this host and image."""
        found = [fallback_warning("this host has", self.image_name)] if self.cpu_fallback else []
        if self.verdict:
            found += self.verdict.warnings
            found += [f"{each.gpu} is left out: {each.reason}" for each in self.verdict.gpus if not each.ok]
        return found

    def card_warnings(self, uuids: tuple[str, ...]) -> list[str]:
        """Return the warnings for a run that gets these cards."""
        cards = self.verdict.gpus if self.verdict else ()
        return [each.warning for each in cards if each.warning and each.gpu.uuid in uuids]

    def with_image(self, image: LocalImage | None) -> Admission:
        """Judge the job by what the image says of itself, or by its name while it is not here. Raise a refusal."""
        demand, verdict = Demand(), None
        if self.host.driver is not None:
            base = self.job.build.base if self.job.build else None
            verdict = judge(base or self.image_name, image.env if image else None, self.host)
            if self.skip_compat:
                verdict = verdict.overridden()
            demand = demand_for(self.job, self.host, verdict, self.settings, self.visible_devices)
        demand = replace(demand, cpus=self.job.cpus or 0, ram_mib=self.job.ram_mib or 0)
        return replace(self, image=image, demand=demand, verdict=verdict)

    def demand_given(self, parameters: Parameters, observations: Sequence[Observation]) -> Demand:
        """Return a run's demand, given what other runs have needed. `memory: auto` takes whole cards until it knows."""
        demand = self.demand
        if self.learns_share and (needed_mib := estimate_memory(parameters, observations)):
            demand = with_share(demand, with_exclusions(self.host, self.settings), share_for(needed_mib))
        return replace(demand, busy_percent=estimate_busy(parameters, observations)) if demand.share_mib else demand

    def plan(self, run: Record, job: Job | None = None) -> Plan:
        """Return the plan for a run, or for another job in that run's folders."""
        return make_plan(
            job or run.job,
            self.settings,
            run_id=run.id,
            image=self.image.id if self.image else self.image_name,
            gpu_count=self.demand.count,
            code_dir=run.project_dir,
            output_dir=run.output_dir,
            image_env=self.image_env,
            recipe_file=RunFolder(self.settings.state_dir, run.root).recipe,
        )


def ticket_for(root: Record, demand: Demand, runs: int = 1, job: Job | None = None) -> Ticket:
    """Return a job's ticket, or with `job` that for one of its runs.

    Its place in the queue is the time of its submission, whoever supervises it.
    """
    job = job or root.job
    ticket = Ticket(root.id, root.name, root.user, root.submitted_at, demand, job.priority, runs)
    return replace(ticket, limit_s=longest_reservation_s(job), give_way_s=job.stop_grace if job.preemptible else None)


def resources_of(job: Job) -> tuple[object, ...]:
    """Return the keys from which a job's demand follows."""
    return job.gpus, job.cpus, job.ram_mib


def gpu_reader_for(job: Job) -> GpuReader | None:
    """Return the reader that a job needs. One that competes only for cores or RAM must know of the GPU jobs too."""
    return GpuReader(optional=not job.gpus.count) if job.gpus.count or job.cpus or job.ram_mib else None


def admit(submission: Submission) -> tuple[Admission, Allocator]:
    """Check a new job against the driver, the engine and the image. Raise the refusal if it can never run here."""
    job, settings = submission.job, submission.settings
    if job.nodes > 1:
        message = f"{job.source}: nodes: {job.nodes} needs a cluster"
        raise LaunchError(Exit.JOB_FILE, "job_file", message, "Run it with --on slurm, or --set nodes=1.")
    gpus = gpu_reader_for(job)
    seen = gpus.read() if gpus else Host()
    image_name = _image_for(submission, has_driver=seen.driver is not None)

    runtime = Runtime.on_this_host()
    check_machine(job, runtime.info.cpus, runtime.info.ram_mib)
    for path in (job.code, settings.state_dir, settings.data_dir, *(mount.source for mount in job.mounts)):
        runtime.host_path(path)  # It raises if the engine cannot mount the path.
    if not submission.after:  # The job before it may have the same port.
        check_ports(job)
    host, mask = seen if job.gpus.count else Host(), os.environ.get("CUDA_VISIBLE_DEVICES")
    admission = Admission(job, settings, submission.skip_compat, mask, host, seen.driver is not None, image_name)
    image = None if admission.builds_image else runtime.find_image(checked_image_name(image_name))
    return admission.with_image(image), Allocator.on(runtime, gpus, settings)


def admit_again(root: Record, allocator: Allocator) -> Admission:
    """Check a job that a new supervisor has taken over: the driver may have changed with a reboot."""
    saved, needs_gpus = root.recovery, root.driver is not None
    assert saved
    try:
        seen = allocator.gpus.read() if allocator.gpus else Host()
    except LaunchError as error:  # Soon after a boot, the driver may not be loaded yet.
        raise TransientError(*error.args) from error
    if needs_gpus and seen.driver is None:
        raise TransientError(Exit.UNFIT, "driver", "The NVIDIA driver is gone.", "See `launch doctor`.")
    host, sees_gpus = seen if needs_gpus else Host(), seen.driver is not None
    admission = Admission(
        root.job, saved.settings, saved.skip_compat, saved.visible_devices, host, sees_gpus, root.image
    )
    # The image's name may mean another image by now.
    prepared = allocator.runtime.find_image(saved.image_id) if saved.image_id else None
    return admission.with_image(prepared or allocator.runtime.find_image(root.image))


def queue_warnings(allocator: Allocator) -> list[str]:
    """Return a warning if the shared folder cannot be used."""
    problem = allocator.queue_dir.problem
    return [f"{problem}, so the job has no place in the queue; reservations still hold"] if problem else []


def _image_for(submission: Submission, has_driver: bool) -> str:
    job = submission.job
    if has_driver or not job.gpus.count:
        return job.image
    if fallback := fallback_image(job, submission.require_gpu, has_driver):
        return fallback
    hint = f"Run it on a GPU machine, or allow the CPU with `cpu_fallback: {CPU_IMAGE}`."
    if not job.has_file:
        hint = f"Run it on a GPU machine, or on the CPU with --gpus 0 --image {CPU_IMAGE}."
    if submission.require_gpu:
        hint = "Run it on a GPU machine: --require-gpu forbids the CPU."
    raise LaunchError(Exit.UNFIT, "no_gpu", f"{job.name} needs a GPU, and this host has no NVIDIA GPU", hint)
