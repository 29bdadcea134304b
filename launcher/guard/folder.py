"""The folder that a run shares with its guard, which the container sees at `GUARD_DIR`:

    *.py, *.sh          the guard's code: a copy, so that an upgrade of the launcher leaves running jobs alone
    command.sh          the job's command, for the image's entrypoint to run
    limits.json         what the supervisor allows the job on each of its cards
    reports/*.report    what each process has allocated; the only part that the job can write
    reports/*.error     an error that the guard has outlived
    reports/*.files     the project's files that a process has used
    reports/not-started is emptied when the command starts
    reports/ending      how the command ended
    reports/packages    the names of the installed packages' metadata
    reports/no-gpu      why torch could not use the job's GPU

A supervisor of a later version may take over the run, so a field is never renamed and a new one has a default.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from launcher.errors import Exit, LaunchError, logger, suppress_and_log
from launcher.guard.container import exchange, reporting
from launcher.host.files import remove_tree
from launcher.job import GUARD_DIR, Mount
from launcher.job.command import restoring
from launcher.plan import Plan
from launcher.values import replace

_CODE = {
    file.name: file.read_bytes() for file in Path(exchange.__file__).parent.iterdir() if file.suffix in (".py", ".sh")
}
"""Read at once: by a sweep's last run, the package may have been upgraded or removed."""
_MAX_FILE_USE_BYTES = 4 * 2**20
_FORGET_AFTER_S = 60.0
"""A process that has been silent for so long has ended. If not, it writes its report again."""

_Mib = Annotated[float, Meta(ge=0, le=2**30)]

_COMMAND = "command.sh"
_NOT_STARTED = f"{reporting.REPORTS_FOLDER}/not-started"
_ENTRYPOINT_PROBLEM = "the image's entrypoint has ended without running the command"
_ENTRYPOINT_HINT = (
    "Set `entrypoint: []` to drop it, or name it as `entrypoint` if the command is meant as its arguments."
)


class CardLimit(Struct, frozen=True):
    """What all of a job's processes together may hold on one card."""

    uuid: str
    share_mib: int | None
    """None for a whole card."""
    limit_mib: int | None = None
    """None while no other job is on the card."""
    overhead_mib: int = 0
    """What the job holds outside torch's allocator, which torch does not count: above all its CUDA contexts."""
    measured_processes: int = 0
    """How many processes that figure is for."""


class CardReport(Struct, frozen=True):
    """What one process has allocated through torch on one card."""

    tensors_mib: _Mib
    reserved_mib: _Mib
    """The tensors and torch's cache."""
    peak_tensors_mib: _Mib
    peak_reserved_mib: _Mib
    is_capped: bool = False
    """Our limit is in force, and is lower than any of the job's own."""
    has_context: bool = True
    """Only a process that has opened the card takes a part of the limit."""
    cap_mib: _Mib | None = None
    """What torch may reserve, under our limit or the job's own."""
    at_oom: "CardReport | None" = None
    """The figures when torch last raised its out-of-memory error in this process."""


class ProcessReport(Struct, frozen=True):
    """The latest figures of one process."""

    pid: int
    started_at: float
    written_at: float
    cards: dict[str, CardReport]
    has_ended: bool = False
    keeps_cache: bool = False
    """The guard may not empty its cache, as where it uses CUDA graphs."""


class Ending(Struct, frozen=True):
    """How a job's command ended, as its container has recorded it."""

    code: int
    was_stopped: bool
    """It had been sent a signal that asks for its end."""
    at: float


class FileUse(Struct):
    """What a run's Python processes have done to the project's files, by their relative paths."""

    is_reported: bool = False
    """Whether any Python has reported at all."""
    overwritten: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)
    """The links to shared datasets that the guard has made, by their paths in the container."""
    appended: dict[str, int] = field(default_factory=dict)
    """Each with its size before the first append."""
    read: set[str] = field(default_factory=set)
    """Only those that had changed since the attempt began."""

    @property
    def written(self) -> set[str]:
        """Those that were overwritten or appended to."""
        return self.overwritten.union(self.appended)


def with_guard(plan: Plan, folder: Path, image_env: Mapping[str, str]) -> Plan:
    """Return the plan with the guard mounted, and first on the job's PYTHONPATH unless it has `guard: false`."""
    own = plan.env.get("PYTHONPATH", image_env.get("PYTHONPATH"))
    env = {"PYTHONPATH": f"{GUARD_DIR}:{own}"} if own else {"PYTHONPATH": GUARD_DIR, "LAUNCH_PYTHONPATH_WAS_UNSET": "1"}
    reports = Mount(str(folder / reporting.REPORTS_FOLDER), f"{GUARD_DIR}/{reporting.REPORTS_FOLDER}")
    mounts = (*plan.mounts, Mount(str(folder), GUARD_DIR, read_only=True), reports)
    return replace(plan, env=plan.env | env if plan.job.guard else plan.env, mounts=mounts)


def reporting_its_start(plan: Plan, guard_folder: Path) -> Plan:
    """Return a plan that hands the command through the image's entrypoint, and notices if that never runs it.

    The entrypoint gets two plain words, `/bin/sh FILE`, so the command stays whole where it says `exec $@` or
    `eval $*`. A report says that the command has not started, until that file empties it. Emptying needs no room on the
    disk, and works for any user that the entrypoint has changed to. Under Docker, `entrypoint.sh` reads the report.
    """
    first = plan.command[0]
    # These are no programs, so they are meant for the entrypoint, as `train.py` is for `python`.
    is_argument = first.startswith("-") or (first.endswith(".py") and not first.startswith(("/", "./")))
    if plan.job.entrypoint is not None or plan.job.session == "shell" or is_argument:
        return plan
    script = f'true >{GUARD_DIR}/{_NOT_STARTED}\nexec {shlex.join([*restoring(plan.env), *plan.command])} "$@"\n'
    report = f"{_ENTRYPOINT_PROBLEM}. {_ENTRYPOINT_HINT}\n"
    for name, text, mode in ((_COMMAND, script, 0o644), (_NOT_STARTED, report, 0o666)):
        (guard_folder / name).write_bytes(os.fsencode(text))
        (guard_folder / name).chmod(mode)
    return replace(plan, command=("/bin/sh", f"{GUARD_DIR}/{_COMMAND}"))


def check_started(plan: Plan) -> None:
    """Raise if the command of a plan whose container has ended never started."""
    folder = next(mount.source for mount in plan.mounts if mount.target == GUARD_DIR)
    with suppress_and_log("see whether the command has started", OSError):
        if Path(folder, _NOT_STARTED).stat().st_size:
            raise LaunchError(Exit.JOB_FILE, "job_file", _ENTRYPOINT_PROBLEM, _ENTRYPOINT_HINT)


class GuardFolder:
    """Writes a run's limits and reads its reports. The methods block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reports = path / reporting.REPORTS_FOLDER
        self._latest: dict[str, ProcessReport] = {}

    def install(self, user: str) -> None:
        """Set the folder up for a new attempt of a job with that `user`."""
        for folder, mode in ((self.path, 0o755), (self._reports, 0o1777 if ":" in user else 0o755)):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(mode)
        for name, content in _CODE.items():
            self._write(name, content)
        (self.path / exchange.LIMITS_FILE).unlink(missing_ok=True)
        for name in os.listdir(self._reports):
            self._remove(name)

    def remove(self) -> None:
        """Remove the folder, once the job has ended."""
        remove_tree(self.path)

    def publish(self, cards: Sequence[CardLimit], now: float) -> None:
        """Replace the limits. The cards are in the order of the bus, as the container numbers them."""
        self._write(exchange.LIMITS_FILE, msgspec.json.encode({"cards": cards, "renewed_at": now}))

    def read_reports(self, now: float) -> list[ProcessReport]:
        """Return each process's latest report, also of those that have lately ended, and log the guard's errors."""
        found = {}
        for name in os.listdir(self._reports):
            with suppress_and_log(f"read the guard's file {name!r}", OSError, msgspec.MsgspecError):
                if name.endswith(reporting.ERROR_SUFFIX):
                    logger.warning("in the job: %s", self._read(name).decode(errors="replace"))
                    self._remove(name)
                elif name.endswith(exchange.REPORT_SUFFIX) and (report := self._read_report(name)):
                    found[name] = report
                    if report.written_at < now - _FORGET_AFTER_S:
                        self._remove(name)
        self._latest = found
        return list(found.values())

    def ending(self) -> Ending | None:
        """Return how the last attempt's command ended, if its container could record that."""
        with suppress_and_log("read how the command ended", OSError):
            at = (self._reports / reporting.ENDING_FILE).stat().st_mtime
            return parse_ending(self._read(reporting.ENDING_FILE).decode(errors="replace"), at)
        return None

    def why_no_gpu(self) -> str | None:
        """Return why torch could not use the job's GPU, if the guard has ended a process for that."""
        if os.path.exists(self._reports / reporting.NO_GPU_FILE):
            with suppress_and_log("read why the job had no GPU", OSError):
                return self._read(reporting.NO_GPU_FILE).decode(errors="replace").partition("\n")[0]
        return None

    def packages(self) -> dict[str, str]:
        """Return the versions of the job's Python and its packages, if it has started one."""
        with suppress_and_log("read the job's packages", OSError):
            names = self._read(reporting.PACKAGES_FILE).decode(errors="replace")
            return dict(re.findall(r"(?m)^([^-\n]+)-([^-\n]+?)(?:-py[\d.]+)?\.(?:dist|egg)-info$", names))
        return {}

    def file_use(self) -> FileUse:
        """Return what the last attempt has done to the project's files, so far."""
        texts = []
        for file in self._reports.glob(f"*{reporting.FILE_USE_SUFFIX}"):
            with suppress_and_log(f"read the guard's file {file.name!r}", OSError):
                texts.append(os.fsdecode(self._read(file.name, _MAX_FILE_USE_BYTES)))
        return parse_file_use(texts)

    def _read_report(self, name: str) -> ProcessReport | None:
        text = exchange.unpack_report(self._read(name))
        return msgspec.json.decode(text, type=ProcessReport) if text else self._latest.get(name)

    def _read(self, name: str, most: int = exchange.MAX_REPORT_BYTES) -> bytes:
        """Read a file that the job has made, which may be a link, a FIFO or huge."""
        file = os.open(self._reports / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return os.read(file, most)
        finally:
            os.close(file)

    def _remove(self, name: str) -> None:
        with suppress_and_log(f"remove the guard's file {name!r}", OSError):
            (self._reports / name).unlink()

    def _write(self, name: str, content: bytes) -> None:
        draft = self.path / f".{name}"
        draft.write_bytes(content)
        draft.chmod(0o644)
        draft.replace(self.path / name)


def parse_ending(text: str, at: float) -> Ending | None:
    """Read the line that `entrypoint.sh` writes. A power cut or a full disk may have cut it short."""
    match = re.fullmatch(r"(\d{1,3}) (stopped)?\n", text)
    return Ending(int(match[1]), bool(match[2]), at) if match else None


def parse_file_use(texts: Iterable[str]) -> FileUse:
    """Read the reports of `file_use.py` and `datasets.py`."""
    use = FileUse()
    for text in texts:
        use.is_reported = True
        for kind, size, name in re.findall(r"(?m)^(appended|written|read|linked) (\d{1,18}) (.+)\n", text):
            if kind == "appended":
                use.appended[name] = min(int(size), use.appended.get(name, int(size)))
            else:
                {"written": use.overwritten, "read": use.read, "linked": use.links}[kind].add(name)
    return use
