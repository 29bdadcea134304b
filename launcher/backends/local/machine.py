"""This machine as commands see it: its driver, its engine and its queue folder."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from launcher.backends.local.admission import admit, ticket_for
from launcher.backends.local.cancel import cancel_job, list_jobs
from launcher.backends.local.checks import check_host, check_toolkit
from launcher.backends.local.status import host_status
from launcher.backends.machine import BuiltImage, Check, Findings, HostJob, Status, Usage
from launcher.errors import Exit, LaunchError
from launcher.host import Host
from launcher.host.gpu_reader import GpuReader
from launcher.host.identity import user_name
from launcher.images.store import BuiltImages
from launcher.runs.record import Phase, Record
from launcher.runs.submission import Submission, draft_record
from launcher.runtime.docker import Runtime
from launcher.runtime.docker.process import Process
from launcher.runtime.interface import LocalImage
from launcher.scheduling.allocator import Allocator, open_queue_dir
from launcher.scheduling.usage import Amount
from launcher.settings import Settings

_HOUR_S = 3600


class LocalMachine:
    """A machine that users share. But for the checks, a method raises if what it needs does not answer.

    It connects on first use and stays connected, since NVML can take seconds to start.
    """

    def __init__(self) -> None:
        self._allocator: Allocator | None = None

    @cached_property
    def _engine(self) -> Runtime:
        return Runtime()

    def hardware(self) -> Host:
        """Return the driver and the GPUs. It needs no engine."""
        return GpuReader().read()

    def find_image(self, name: str) -> LocalImage | None:
        """Look up an image without pulling it."""
        return self._engine.find_image(name)

    def check(self, image: str) -> Findings:
        """Check all that a job in this image needs, without starting a container. A fault is a failed check."""
        return check_host(image)

    def check_toolkit(self, image: str, findings: Findings) -> list[Check]:
        """Check that a container gets each of the findings' cards. A fault is a failed check."""
        try:
            return check_toolkit(image, findings.host, findings.cards)
        except LaunchError as error:
            return [Check.failure("toolkit", error)]

    def can_start(self, submission: Submission) -> bool:
        """Tell whether a job would start at once. Raise if it could never run here."""
        admission, allocator = admit(submission)
        return bool(
            allocator.decide(ticket_for(draft_record(submission), admission.demand), allocator.snapshot()).placements
        )

    def status(self, settings: Settings) -> Status:
        """End the reservations that have expired, and return who holds what and who waits, with or without a driver."""
        self._allocator = self._allocator or Allocator.on(Runtime.on_this_host(), GpuReader(), settings)
        try:
            return host_status(self._allocator)
        except LaunchError as error:
            if error.kind != "driver":
                raise
            found = host_status(Allocator.on(self._allocator.runtime, None, settings))
            found.warnings.insert(0, f"{error.message} {error.hint}")
            return found

    def usage(self, since: float, settings: Settings) -> list[Usage]:
        """Sum up what each user's supervisors have reported in the queue folder."""
        files = open_queue_dir(Runtime.on_this_host(), settings).usage.totals(since)
        since = max(since, min((file.since for file in files), default=0))
        by_user: dict[str, Amount] = defaultdict(Amount)
        for file in files:
            by_user[user_name(file.uid)] = by_user[user_name(file.uid)].plus(file.amount)
        return [
            Usage(user, round(runs), round(gpu_s / _HOUR_S, 6), round(min(idle_gpu_s, gpu_s) / _HOUR_S, 6), since)
            for user, (runs, gpu_s, idle_gpu_s) in by_user.items()
            if runs or gpu_s
        ]

    def jobs(self, settings: Settings) -> list[HostJob]:
        """Return every user's jobs and runs that hold something or wait."""
        return list_jobs(self._engine, open_queue_dir(self._engine, settings))

    def cancel(self, job: HostJob, reason: str, settings: Settings) -> None:
        """Stop anybody's job, and return when it holds and awaits nothing. Its owner is told the `reason`."""
        cancel_job(job, reason, self._engine, open_queue_dir(self._engine, settings))

    def mounted_paths(self) -> Collection[str]:
        """Return the paths that running containers mount."""
        return self._engine.mounted_paths()

    def built_images(self, settings: Settings) -> list[BuiltImage]:
        """Return the images that were built for the caller, each with the time when a job last asked for it."""
        asked = dict(BuiltImages(self._engine, settings.state_dir).last_asked())
        return [
            BuiltImage(name, at, found.bytes) for name, at in asked.items() if (found := self._engine.find_image(name))
        ]

    def remove_image(self, image: BuiltImage, settings: Settings) -> None:
        """Remove a built image, unless a job has asked for it since its `used_at`."""
        BuiltImages(self._engine, settings.state_dir).remove(image.name, unless_asked_after=image.used_at)


def start_process(record: Record, command: Sequence[str], terminal: bool) -> Process:
    """Start a command in a job's container, or raise if that is not running."""
    if record.phase not in (Phase.RUNNING, Phase.STOPPING):
        now = f"it is {record.phase}" if record.active else f"it has ended ({record.state})"
        hint = "Try again once it has started." if record.active else f"`launch shell {record.id}` opens it anew."
        if record.phase is Phase.SUSPENDED:
            hint = f"`launch resume {record.id}` lets it go on."
        raise LaunchError(Exit.USAGE, "not_running", f"{record.name} ({record.id}) is not running: {now}", hint)
    runtime = Runtime()
    found = [each for each in runtime.reservations() if (each.id, each.state) == (record.id, "running")]
    if not found:
        hint = "It may just have ended, or be paused. Otherwise check DOCKER_HOST."
        raise LaunchError(Exit.UNAVAILABLE, "not_running", f"the engine has no running container of {record.id}", hint)
    return runtime.start_process(found[0].container, command, terminal)
