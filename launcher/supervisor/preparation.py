"""The `preparing` phase: all that must be there before a job may queue. None of it holds a GPU."""

import asyncio
from asyncio import to_thread
from functools import partial

from launcher.backends.local.admission import Admission, admit_again, resources_of
from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.job import Job
from launcher.placement import Placement
from launcher.plan.cache import prepare_once
from launcher.runs.events import Prepared
from launcher.runs.log import Excerpt, LogWriter, Stream
from launcher.runs.record import WAITING_PHASES, Record
from launcher.runs.secrets import MaskedOutput, secret_values
from launcher.runs.submission import skip_error
from launcher.runtime.interface import ContainerExit, LocalImage, OutputSink
from launcher.runtime.request import ContainerRequest, request_for
from launcher.scheduling.allocator import Allocator
from launcher.supervisor.records import Records
from launcher.supervisor.tasks import log_errors
from launcher.supervisor.workspace import Workspace
from launcher.values import replace

_POLL_S = 0.5
_RETRY_AFTER_S = 2.0


def prepare_container_name(root_id: str) -> str:
    """Return the name under which a job's `prepare` step stands in the ledger."""
    return f"prepare for {root_id}"


class Preparation:
    """Waits for the jobs of `--after`, gets the image, installs packages and runs `prepare`."""

    def __init__(self, records: Records, workspace: Workspace, allocator: Allocator) -> None:
        self.waiting_for: str | None = None
        """Set while it waits for something that may take long."""
        self._records = records
        self._workspace = workspace
        self._allocator = allocator
        self._runtime = allocator.runtime
        self._in_prepare = asyncio.Lock()
        self._has_begun_step = False
        """There is a container or a half-filled folder, which the thread must be allowed to remove."""
        self._container: str | None = None

    async def prepare(self, admission: Admission | None) -> Admission:
        """Make the waiting runs ready for the queue, and return their admission. Without one, admit the job again."""
        records = self._records
        while True:
            try:
                admission = admission or await to_thread(admit_again, records.root, self._allocator)
                admission, image_digest = await self._get_ready(records.root, admission)
                break
            except TransientError as error:
                self._check_not_ended()
                logger.warning("cannot prepare the job yet: %s", error)
                self._report(f"the host: {error.message}")
                await asyncio.sleep(_RETRY_AFTER_S)
        self._check_not_ended()
        root, self.waiting_for = records.root, None
        assert root.recovery
        assert admission.image
        saved = replace(root.recovery, image_id=admission.image.id)
        if resources_of(root.job) == resources_of(admission.job):  # Otherwise `launch update` has set it meanwhile.
            saved = replace(saved, demand=admission.demand)
        waiting_for = root.waiting_for if root.hold_reason else None
        records.update(root.id, recovery=saved, image_digest=image_digest, waiting_for=waiting_for)
        records.warn(root.id, admission.warnings())
        for run in (run for run in records.runs if run.phase in WAITING_PHASES):
            records.update(run.id, image_digest=image_digest, driver=admission.host.driver)
            records.apply(run.id, Prepared())
        return admission

    async def close(self) -> None:
        """End the `prepare` step of a job that has ended. A pull or a build ends with this process."""
        if container := self._container:
            with log_errors("stop `prepare`"):
                await to_thread(self._runtime.remove, container)
        if self._has_begun_step:
            async with self._in_prepare:
                pass

    async def _get_ready(self, root: Record, admission: Admission) -> tuple[Admission, str]:
        """Return the admission with the image that all runs use, and the digest of its base."""
        log, prepared_id = self._records.log(root.id), root.recovery.image_id if root.recovery else None
        if admission.image and admission.image.id == prepared_id and root.image_digest:
            return admission, root.image_digest
        for other in () if prepared_id else root.after:
            await self._wait_for_success(other)

        if admission.builds_image:
            self._report("its image to be built")
            image = await self._build(root, admission, None, log)
        else:
            image = (None if root.after else admission.image) or await self._image(admission.image_name, log)
        if image != admission.image:
            admission = admission.with_image(image)
        if root.job.pip:
            self._report("its packages")
            admission = replace(admission, image=await self._build(root, admission, image, log))
        if root.job.prepare:
            self._report("prepare")
            async with self._in_prepare:
                await to_thread(self._prepare_once, root, admission, log)
        return admission, image.digest

    async def _wait_for_success(self, other: str) -> None:
        record = await to_thread(self._workspace.other_job, other)
        if record.active:
            self._records.say(self._records.id, f"waiting for job {other} to succeed")
        while record.active:
            self._report(f"job {other}")
            await asyncio.sleep(_POLL_S)
            record = await to_thread(self._workspace.other_job, other)
        if error := skip_error([record]):
            raise error

    async def _image(self, name: str, log: LogWriter) -> LocalImage:
        if image := await to_thread(self._runtime.find_image, name):
            return image
        self._report(f"the image {name}")
        from launcher.images import fetch  # Most jobs find their image.

        return await to_thread(fetch.obtain, self._runtime, name, log)

    async def _build(self, root: Record, admission: Admission, base: LocalImage | None, log: LogWriter) -> LocalImage:
        """Return the image that adds the job's packages to a base, or without a base that of its Dockerfile."""
        from launcher.images import job_image, store  # Most jobs build nothing.

        loop, images = asyncio.get_running_loop(), store.BuiltImages(self._runtime, admission.settings.state_dir)

        def build() -> LocalImage:
            with self._workspace.files.code_folder() as code_dir:
                run = replace(root, code_dir=code_dir)
                if base:
                    recipe = job_image.pip_recipe(run, base, admission.host)
                    loop.call_soon_threadsafe(self._record_image, recipe.name, False)
                    return images.ensure(recipe, log)
                name, image = images.build(*job_image.dockerfile_request(run), log)
                loop.call_soon_threadsafe(self._record_image, name, True)
                return image

        return await to_thread(build)

    def _record_image(self, name: str, is_own_base: bool) -> None:
        records = self._records
        for run in dict.fromkeys([records.id, *(each.id for each in records.runs if each.active)]):
            names = tuple(dict.fromkeys([*records[run].built_images, name]))
            records.update(run, built_images=names, image=name if is_own_base else records[run].image)

    def _prepare_once(self, root: Record, admission: Admission, log: LogWriter) -> None:
        assert admission.image
        run, data_dir = partial(self._run_step, root, admission, log), admission.settings.data_dir
        with self._workspace.files.code_folder() as code_dir:
            prepare_once(root.job, admission.image.id, data_dir, code_dir, self._workspace.folder.recipe, run, log.say)

    def _run_step(self, root: Record, admission: Admission, log: LogWriter, step: Job, key: str) -> tuple[int, str]:
        """Run the `prepare` command in a container of its own, and return its exit code and output."""
        runtime, workspace, excerpt = self._runtime, self._workspace, Excerpt()
        # Set before the check, as the loop ends the job before it reads this: one of the two sees the other.
        self._has_begun_step = True
        self._check_not_ended()
        plan = replace(admission.plan(root, step), id=f"prepare-{key}", name=prepare_container_name(root.id))
        workspace.claim_mount_points(step)
        # We hold the step's lock, so a container that is still there has lost its supervisor and must not go on.
        for leftover in runtime.containers():
            if leftover.id == plan.id:
                runtime.remove(leftover.container)

        def take(stream: int, data: bytes) -> None:
            # Stdout is the job's alone, so that it reads the same whether or not this run did the preparing.
            log.write(Stream.STDERR, data)
            excerpt.add(stream, data)

        traits, now = runtime.traits(), self._records.now()
        with workspace.files.step(plan, admission.image_env) as plan:
            request = request_for(plan, Placement(), traits, 1, now, from_files=workspace.from_files)
            assert admission.image
            request = request.recording_its_ending(admission.image.entrypoint, admission.image.stop_signal)
            ended = self._run_container(replace(request, ulimits=step.ulimits), take)
        if ended.started_at is None or (ended.code and ended.engine_restarted):
            raise TransientError(Exit.UNAVAILABLE, "engine_down", "the engine went down during `prepare`")
        return ended.code, str(excerpt)

    def _run_container(self, request: ContainerRequest, sink: OutputSink) -> ContainerExit:
        runtime = self._runtime
        self._container = container_id = runtime.create(request)
        container = runtime.container(container_id)
        try:
            self._check_not_ended()
            output = MaskedOutput(sink, secret_values(request.plan.job, container.variables()))
            container.start()
            ended = container.follow(output.write)
            output.flush()
        finally:
            self._container = None
            container.close()
            runtime.remove(container_id)
        return ended

    def _check_not_ended(self) -> None:
        if not self._records.root.active:
            raise LaunchError(Exit.TERMINATED, "cancelled", "the job was cancelled")

    def _report(self, waiting_for: str) -> None:
        self.waiting_for, root = waiting_for, self._records.root
        self._records.check_conditions()
        if root.active and not root.hold_reason and root.waiting_for != waiting_for:
            logger.info("the job waits for %s", waiting_for)
            self._records.update(root.id, waiting_for=waiting_for)
