"""The attempts at one run, inside its allocation."""

import math
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from launcher.diagnosis import RETRYABLE, Evidence, diagnose
from launcher.errors import Exit, LaunchError
from launcher.host import as_devices
from launcher.plan import code
from launcher.runs import outcome
from launcher.runs.log import Stream
from launcher.runs.record import Finding, Record, names_of
from launcher.slurm import images, nodes, script
from launcher.slurm.mailbox import Order
from launcher.slurm.nodes import Node
from launcher.slurm.request import Meeting, request_for
from launcher.slurm.steps import Ending, Steps
from launcher.units import format_duration

# Apptainer's word, with its exit code 255; that of pyxis_slurmstepd.c; and srun's own.
_NOT_STARTED = re.compile(
    r"(?m)^FATAL:   .*|pyxis: couldn't start container|^srun: (?:error: Unable to create step|unrecognized option).*"
)
_OUT_OF_MEMORY = re.compile(r"(?m)^srun: error: \S+: tasks? \S+ Out Of Memory|^slurmstepd.*oom[-_]kill event")
# The job has whole cards already, so another try would get no more memory.
_RETRYABLE = RETRYABLE - {"cuda_oom"}


class Attempts:
    def __init__(self, order: Order, steps: Steps, record: Record) -> None:
        self.record = record
        """As it stands, also when an exception cuts `run` short."""
        self._order = order
        self._steps = steps
        self._log = order.mailbox.log(record.id)
        minutes = script.minutes(record.job)
        self._allocation_ends = time.monotonic() + 60 * minutes if minutes else math.inf

    def run(self) -> None:
        job = self.record.job
        self._publish(state="running")
        self._note_edits()
        while True:
            self._attempt()
            cause = self.record.diagnosis and self.record.diagnosis.cause
            if not self.record.exit_code or cause not in _RETRYABLE or self.record.attempts > job.retries:
                return
            self._log.say(f"attempt {self.record.attempts} failed ({cause}); trying again")
            self._publish(state="running", exit_code=None, exit_source=None, finished_at=None, diagnosis=None)

    def _attempt(self) -> None:
        submission, job = self._order.submission, self.record.job
        found = self._look()
        fallback = job.cpu_fallback if nodes.falls_back(found, submission) else None
        image = images.image_for(fallback or job.image, job, self._order.runtime, submission.settings.data_dir)
        images.obtain(image, self._steps.run, self._log.say)
        contents = images.inspect(image)
        gpus = names_of(gpu for node in found for gpu in node.host.gpus)
        self._publish(image=image.name, cpu_fallback=bool(fallback), driver=found[0].host.driver, gpus=gpus)
        if fallback:
            self._warn([f"the job's nodes have no NVIDIA GPU, so it runs on the CPU, in {fallback}"])
        elif job.gpus.count:
            self._warn(nodes.check(found, submission, contents.env))
        for node in found:
            self._log.say(f"Slurm job {self.record.slurm_id} on {node.name}: {as_devices(node.host.gpus)}")

        meeting = Meeting(found[0].hostname, str(found[0].free_port))
        request = request_for(self.record, submission.settings, image, contents, meeting, self.record.attempts + 1)
        request.plan.create_folders()
        self._publish(attempts=self.record.attempts + 1, started_at=time.time())
        ending = self._steps.run(request.srun(), self._log.write, request.srun_env(), self._deadline())
        if self._log.loss:
            self._warn([self._log.loss])
        if ending.timed_out:
            self._log.say(f"stopped: the time limit of {format_duration(job.timeout or 0)} is up")
            self.record = outcome.stopped(self.record, Exit.TIME_LIMIT)
        else:
            refuse_if_not_started(ending)
            self._conclude(ending, found)

    def _look(self) -> list[Node]:
        job, printed = self.record.job, bytearray()
        one_a_node = script.shape(job) | {"ntasks": job.nodes, "ntasks-per-node": 1, "export": "ALL"}
        ending = self._steps.run(
            ["srun", *script.flags(one_a_node), *self._order.mailbox.command("look")],
            lambda stream, data: printed.extend(data if stream is Stream.STDOUT else b""),
        )
        found = nodes.parse(bytes(printed))
        if len(found) < job.nodes:
            hint = "Every node must see pyg-launch, its Python and LAUNCH_STATE_DIR under the same paths."
            raise LaunchError(Exit.UNAVAILABLE, "cluster", f"cannot check the nodes:\n{ending.output[-2000:]}", hint)
        return found

    def _deadline(self) -> float:
        """Early enough for `stop_grace` to pass before Slurm takes the allocation back."""
        job, now = self.record.job, time.monotonic()
        if not job.timeout:
            return math.inf
        return min(now + job.timeout, self._allocation_ends - min(job.stop_grace, job.timeout / 2))

    def _conclude(self, ending: Ending, found: Sequence[Node]) -> None:
        submission, host = self._order.submission, found[0].host
        evidence = Evidence(
            output=ending.output,
            exit_code=ending.code,
            oom_killed=bool(_OUT_OF_MEMORY.search(ending.output)),
            gpus=host.gpus,
            ram_mib=submission.job.ram_mib,
            data_dir=submission.settings.data_dir,
            image=self.record.image,
            host=host,
        )
        diagnosis = diagnose(evidence)
        finding = Finding(diagnosis.cause, diagnosis.hint) if diagnosis else None
        self.record, doubts = outcome.diagnosed(self.record, ending.code, finding)
        self._warn(doubts)

    def _note_edits(self) -> None:
        job = self.record.job
        if not job.snapshot and (now := code.revision(job.code)).differs_from(self._order.revision):
            self.record = outcome.at_revision(self.record, now)
            self._warn([code.CHANGED])

    def _warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self.record.warnings:
                self._log.say(warning, Stream.WARNING)
                self.record = replace(self.record, warnings=(*self.record.warnings, warning))

    def _publish(self, **fields: object) -> None:
        self.record = replace(self.record, **fields)  # type: ignore[arg-type]
        self._order.mailbox.put(f"{self.record.id}.running", self.record)


def refuse_if_not_started(ending: Ending) -> None:
    said = _NOT_STARTED.search(ending.output)
    if ending.code and said and (ending.code == 255 or not said[0].startswith("FATAL")):
        hint = "Check slurm.runtime, and that every node sees the image, the code and the mounts."
        raise LaunchError(Exit.UNAVAILABLE, "cluster", f"the container did not start: {said[0]}", hint)
