"""The `preparing` phase: all that must be there before a job may queue. None of it holds a GPU."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import partial

from launcher.backends.local.admission import Admission, admit_again
from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import log_failure
from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.job import Job
from launcher.placement import Placement
from launcher.plan.cache import prepare_once
from launcher.runs.log import Excerpt, LogWriter, Stream
from launcher.runs.record import Record
from launcher.runs.secrets import MaskedOutput, secret_values
from launcher.runs.submission import skip_error
from launcher.runtime.images import fetch
from launcher.runtime.interface import ContainerExit, LocalImage, OutputSink
from launcher.runtime.request import ContainerRequest, request_for

_POLL_S = 0.5
_RETRY_AFTER_S = 2.0


class Stage(Enum):
    """How far the preparation has come."""

    IDLE = auto()
    CHECKING = auto()
    WAITING = auto()
    """For something that may take long, and that ends with this process."""
    RUNNING_PREPARE = auto()
    """There is a container or a half-filled folder, which the thread must be allowed to remove."""
    DONE = auto()


def prepare_container_name(root_id: str) -> str:
    """Return the name under which a job's `prepare` step stands in the ledger."""
    return f"prepare for {root_id}"


class Preparation:
    """Waits for the jobs of `--after`, gets the image, installs packages and runs `prepare`, in one thread.

    It calls `on_ready` with the admission that all runs use, and the digest of their base image.
    """

    def __init__(
        self, context: Context, on_ready: Callable[[Admission, str], None], on_error: Callable[[Exception], None]
    ) -> None:
        self._context = context
        self._runtime = context.allocator.runtime
        self._on_ready = on_ready
        self._on_error = on_error
        self.stage = Stage.IDLE
        self.waiting_for: str | None = None
        self._is_cancelled = False
        self._container: str | None = None

    def start(self, admission: Admission | None = None) -> None:
        """Begin, unless that has happened. Without an admission, the job is admitted again."""
        if self.stage is Stage.IDLE:
            self.stage = Stage.CHECKING
            recorder = self._context.recorder
            work = partial(self._prepare_until_done, recorder.root, admission, recorder.log(recorder.id))
            self._context.loop.run_in_thread(work, self._on_done, self._on_failed)

    def cancel(self) -> None:
        """End the `prepare` step. A pull or a build ends with this process."""
        was_cancelled, self._is_cancelled = self._is_cancelled, True
        if self._container and not was_cancelled:
            remove, on_error = partial(self._runtime.remove, self._container), partial(log_failure, "stop `prepare`")
            self._context.loop.run_in_thread(remove, lambda _: None, on_error)

    def _on_done(self, result: tuple[Admission, str]) -> None:
        self.stage = Stage.DONE
        self._on_ready(*result)

    def _on_failed(self, error: Exception) -> None:
        self.stage = Stage.IDLE  # A run that is still under way may need another attempt.
        self._on_error(error)

    def _prepare_until_done(self, root: Record, admission: Admission | None, log: LogWriter) -> tuple[Admission, str]:
        while True:
            try:
                admission = admission or admit_again(root, self._context.allocator)
                return self._prepare(root, admission, log)
            except TransientError as error:
                self._check_not_cancelled()
                logger.warning("cannot prepare the job yet: %s", error)
                self._report(f"the host: {error.message}")
                self._context.loop.clock.sleep(_RETRY_AFTER_S)

    def _prepare(self, root: Record, admission: Admission, log: LogWriter) -> tuple[Admission, str]:
        prepared_id = root.recovery.image_id if root.recovery else None
        if admission.image and admission.image.id == prepared_id and root.image_digest:
            return admission, root.image_digest
        for other in () if prepared_id else root.after:
            self._wait_for_success(other, log)

        if admission.builds_image:
            self._report("its image to be built")
            image = self._build(root, admission, None, log)
        else:
            image = (None if root.after else admission.image) or self._image(admission.image_name, log)
        if image != admission.image:
            admission = admission.with_image(image)
        if root.job.pip:
            self._report("its packages")
            admission = replace(admission, image=self._build(root, admission, image, log))
        if root.job.prepare:
            self._report("prepare")
            assert admission.image
            run = partial(self._run_step, root, admission, log)
            data_dir, recipe_file = admission.settings.data_dir, self._context.workspace.folder.recipe
            with self._context.workspace.files.code_folder() as code_dir:
                prepare_once(root.job, admission.image.id, data_dir, code_dir, recipe_file, run, log.say)
        return admission, image.digest

    def _wait_for_success(self, other: str, log: LogWriter) -> None:
        record = self._context.workspace.other_job(other)
        if record.active:
            self._report(f"job {other}")
            log.say(f"waiting for job {other} to succeed")
        while record.active:
            self._context.loop.clock.sleep(_POLL_S)
            record = self._context.workspace.other_job(other)
        if error := skip_error([record]):
            raise error

    def _image(self, name: str, log: LogWriter) -> LocalImage:
        if image := self._runtime.find_image(name):
            return image
        self._report(f"the image {name}")
        return fetch.obtain(self._runtime, name, log)

    def _build(self, root: Record, admission: Admission, base: LocalImage | None, log: LogWriter) -> LocalImage:
        """Return the image that adds the job's packages to a base, or without a base that of its Dockerfile."""
        from launcher.runtime.images import job_image, store  # Most jobs build nothing.

        with self._context.workspace.files.code_folder() as code_dir:
            if base:
                recipe = job_image.pip_recipe(replace(root, code_dir=code_dir), base)
            else:
                recipe = job_image.dockerfile_recipe(
                    replace(root, code_dir=code_dir), lambda name: self._image(name, log).id
                )
            self._context.loop.post(partial(self._record_image, recipe.name, is_own_base=base is None))
            return store.BuiltImages(self._runtime, admission.settings.state_dir).ensure(recipe, log)

    def _record_image(self, name: str, is_own_base: bool) -> None:
        recorder = self._context.recorder
        for run in dict.fromkeys([recorder.id, *(each.id for each in recorder.runs if each.active)]):
            names = tuple(dict.fromkeys([*recorder[run].built_images, name]))
            recorder.update(run, built_images=names, image=name if is_own_base else recorder[run].image)

    def _run_step(self, root: Record, admission: Admission, log: LogWriter, step: Job, key: str) -> tuple[int, str]:
        """Run the `prepare` command in a container of its own, and return its exit code and output."""
        runtime, workspace, excerpt = self._runtime, self._context.workspace, Excerpt()
        # Set before the check, as `cancel` sets its flag before the loop reads this: one of the two sees the other.
        self.stage = Stage.RUNNING_PREPARE
        self._check_not_cancelled()
        plan = replace(admission.plan(root, step), id=f"prepare-{key}", name=prepare_container_name(root.id))
        workspace.claim_mount_points(step)
        # We hold the step's lock, so a container that is still there has lost its supervisor and must not go on.
        for leftover in runtime.containers():
            if leftover.id == plan.id:
                runtime.remove(leftover.container)

        def take(stream: int, data: bytes) -> None:
            # Stdout is the job's alone, so that it reads the same whether or not this run did the preparing.
            log.write(Stream.STDERR, data)
            excerpt.add(data)

        traits, now = runtime.traits(), self._context.loop.clock.time()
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
            self._check_not_cancelled()
            output = MaskedOutput(sink, secret_values(request.plan.job, container.variables()))
            container.start()
            ended = container.follow(output.write)
            output.flush()
        finally:
            self._container = None
            container.close()
            runtime.remove(container_id)
        return ended

    def _check_not_cancelled(self) -> None:
        if self._is_cancelled:
            raise LaunchError(Exit.TERMINATED, "cancelled", "the job was cancelled")

    def _report(self, waiting_for: str) -> None:
        """Say, from the thread, what the job waits for."""
        self.stage, self.waiting_for = Stage.WAITING, waiting_for

        def note() -> None:
            if self._context.recorder.root.active and not self._context.recorder.root.hold_reason:
                logger.info("the job waits for %s", waiting_for)
                self._context.recorder.update(self._context.recorder.id, waiting_for=waiting_for)

        self._context.loop.post(note)
