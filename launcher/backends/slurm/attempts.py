"""The attempts at one run, inside its allocation."""

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

from launcher.backends.slurm import images, nodes, script, step_output
from launcher.backends.slurm.nodes import NodeReport
from launcher.backends.slurm.spool import BatchJob
from launcher.backends.slurm.srun import Rendezvous, SrunRequest, plan_for, request_for, variables_of_env_files
from launcher.backends.slurm.steps import StepResult, StepRunner
from launcher.diagnosis import Evidence, describe_observed, diagnose, find_failure
from launcher.errors import Exit, LaunchError, suppress_and_log
from launcher.guard import GuardFolder
from launcher.guard.folder import check_started
from launcher.host import as_devices
from launcher.plan import Plan
from launcher.plan.run import fallback_image, fallback_warning
from launcher.results.reader import MetricsReader
from launcher.runs import events as ev
from launcher.runs.files.job_files import CODE_EDITED, JobFiles, where_files_are
from launcher.runs.log import Stream
from launcher.runs.paths import RunFolder
from launcher.runs.record import Phase, Record, StopReason, names_of
from launcher.runs.transitions import step_and_log
from launcher.units import format_duration
from launcher.values import replace

_READ_METRICS_EVERY_S = 2.0


class SlurmAttempts:
    """Takes a run from `queued` to `finished`. A retry stays in the allocation."""

    def __init__(self, batch_job: BatchJob, steps: StepRunner, record: Record) -> None:
        self.record = record
        """As it stands, also when an exception cuts `run` short."""
        self._batch_job = batch_job
        self._steps = steps
        self._files = JobFiles(batch_job.record, batch_job.spool.state_dir)
        self._log = batch_job.spool.log(record.id, record.job.log_limit_mib)
        minutes = script.minutes(record.job)
        self._allocation_ends = time.monotonic() + 60 * minutes if minutes else math.inf

    def run(self) -> None:
        """Make attempts for as long as the life cycle queues the run again."""
        while self.record.phase is Phase.QUEUED:
            self._publish(waiting_for="its nodes and its image to be checked")
            found = self._check_nodes()
            self._attempt(self._request(found), found)

    def _request(self, found: Sequence[NodeReport]) -> SrunRequest:
        """Choose the image, judge the nodes by it, and build the srun command."""
        submission, job = self._batch_job.submission, self.record.job
        has_driver = any(node.host.driver or node.error for node in found)
        fallback = fallback_image(job, submission.require_gpu, has_driver)
        image = images.image_for(self._batch_job, fallback)
        images.obtain(image, self._steps.run, self._log.say)
        image = images.inspected(image)
        gpus = names_of(gpu for node in found for gpu in node.host.gpus)
        self._publish(image=image.name, cpu_fallback=bool(fallback), driver=found[0].host.driver, gpus=gpus)
        if fallback:
            self._warn([fallback_warning("the job's nodes have", fallback)])
        elif job.gpus.count:
            self._warn(nodes.check(found, submission, image.env))
        peers = Rendezvous(found[0].hostname, str(found[0].free_port))
        from_files = variables_of_env_files(self._batch_job, image)
        plan = plan_for(self.record, submission.settings, image, peers)
        plan = self._files.place(self.record, plan, image.env, may_overlay=False)
        return request_for(self.record, plan, image, peers, from_files)

    def _attempt(self, request: SrunRequest, found: Sequence[NodeReport]) -> None:
        folder, message = where_files_are(self.record, request.plan)
        if message and folder != self.record.code_dir:
            self._log.say(message)
        self.record = replace(self.record, code_dir=folder)
        for node in found:
            self._log.say(f"Slurm job {self.record.slurm_id} on {node.name}: {as_devices(node.host.gpus)}")
        self._files.fill(self.record, request.plan)
        started_at = time.time()
        self._apply(ev.Allocated(None, self.record.gpus))
        self._apply(ev.Started(started_at))
        self._publish()
        result = self._run_step(request)
        self._warn(self._log.losses())
        if result.timed_out:
            self._log.say(f"stopped: the time limit of {format_duration(self.record.job.timeout or 0)} is up")
            self._apply(ev.StopRequested(StopReason.TIME_LIMIT, started_at))
        else:
            refuse_if_not_started(result, request.plan)
        evidence = Evidence(
            output=result.output,
            exit_code=result.code,
            oom_killed=step_output.ran_out_of_memory(result.output),
            gpus=tuple(replace(gpu, free_mib=None) for gpu in found[0].host.gpus),  # Read before the job began.
            job=self.record.job,
            ram_mib=self.record.job.ram_mib,
            data_dir=self._batch_job.submission.settings.data_dir,
            image=self.record.image,
            host=found[0].host,
            code_files=self._files.code_files(),
        )
        # It has no larger demand: the job has whole cards already.
        guard = GuardFolder(RunFolder(self._batch_job.spool.state_dir, self.record.id).guard)
        event = ev.Exited(
            result.code, started_at, time.time(), diagnosis=diagnose(evidence), why_no_gpu=guard.why_no_gpu()
        )
        if result.code:
            observed = describe_observed(evidence, guard.packages(), self.record.output_dir)
            event = replace(event, failure=find_failure(result.output, result.code), observed=observed)
        self._apply(event)

    def _run_step(self, request: SrunRequest) -> StepResult:
        """Run the job's command, and keep its metrics up to date."""
        reader, next_reading = MetricsReader(self.record), 0.0
        reader.secrets = request.secrets

        def take_output(stream: Stream, data: bytes) -> None:
            self._log.write(stream, data)
            reader.add_output(stream, data)

        def publish_metrics() -> None:
            nonlocal next_reading
            if time.monotonic() >= next_reading:
                next_reading = time.monotonic() + _READ_METRICS_EVERY_S
                if (metrics := reader.read()) != self.record.metrics:
                    with suppress_and_log("publish the job's metrics", OSError):
                        self._publish(metrics=metrics)

        try:
            result = self._steps.run(
                request.srun(), take_output, request.srun_env(), self._deadline(), publish_metrics, request.secrets
            )
        finally:
            self.record = replace(self.record, **reader.conclude(self.record, self._batch_job.spool.state_dir))
            with suppress_and_log("tidy the run's files", OSError, LaunchError):
                if (code_hash := self._files.end_attempt(self.record)) != self.record.code_hash:
                    self.record = replace(self.record, code_hash=code_hash)
                    self._warn([CODE_EDITED])
        self._warn(reader.warnings(has_succeeded=result.code == 0))
        return result

    def _apply(self, event: ev.Event) -> None:
        self.record, said = step_and_log(self.record, event, time.time())
        for message in said:
            if message.is_warning:
                self._warn([message.text])
            else:
                self._log.say(message.text)

    def _check_nodes(self) -> list[NodeReport]:
        job, printed = self.record.job, bytearray()
        one_a_node = script.shape(job) | {"ntasks": job.nodes, "ntasks-per-node": 1, "export": "ALL"}
        result = self._steps.run(
            ["srun", *script.flags(one_a_node), *self._batch_job.spool.command("look")],
            lambda stream, data: printed.extend(data if stream is Stream.STDOUT else b""),
        )
        found = nodes.parse(bytes(printed))
        if len(found) < job.nodes:
            hint = "Every node must see pyg-launch, its Python and LAUNCH_STATE_DIR under the same paths."
            raise LaunchError(Exit.UNAVAILABLE, "cluster", f"cannot check the nodes:\n{result.output[-2000:]}", hint)
        return found

    def _deadline(self) -> float:
        """Return when to stop the step, so that `stop_grace` passes before Slurm takes the allocation back."""
        job, now = self.record.job, time.monotonic()
        if not job.timeout:
            return math.inf
        return min(now + job.timeout, self._allocation_ends - min(job.stop_grace, job.timeout / 2))

    def _warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            if warning not in self.record.warnings:
                self._log.say(warning, Stream.WARNING)
                self.record = self.record.with_warning(warning)

    def _publish(self, **changes: Any) -> None:
        self.record = replace(self.record, **changes)
        self._batch_job.spool.put(f"{self.record.id}.running", self.record)


def refuse_if_not_started(result: StepResult, plan: Plan) -> None:
    """Raise if a step's output shows that its container never started, or if its command was not run."""
    if reason := step_output.why_not_started(result.output, result.code):
        hint = "Check slurm.runtime, and that every node sees the image, the code and the mounts."
        raise LaunchError(Exit.UNAVAILABLE, "cluster", f"the container did not start: {reason}", hint)
    if not result.code or step_output.first_failure(result.output):
        check_started(plan)
