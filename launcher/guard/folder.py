"""The folder that a run shares with its guard, which the container sees at `GUARD_DIR`:

    *.py, *.sh          the guard's code: a copy, so that an upgrade of the launcher leaves running jobs alone
    limits.json         what the supervisor allows the job on each of its cards
    reports/*.report    what each process has allocated; the only part that the job can write
    reports/*.error     an error that the guard has outlived
    reports/*.files     the project's files that a process has used
    reports/ending      how the command ended
    reports/packages    the names of the installed packages' metadata
    reports/no-gpu      why torch could not use the job's GPU

A supervisor of a later version may take over the run, so a field is never renamed and a new one has a default.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from launcher.errors import logger, suppress_and_log
from launcher.guard.container import exchange, reporting
from launcher.guard.notes import Ending, FileUse, parse_ending, parse_file_use
from launcher.host.folders import remove_tree
from launcher.job import GUARD_DIR, Mount
from launcher.plan import Plan

_CODE = {
    file.name: file.read_bytes() for file in Path(exchange.__file__).parent.iterdir() if file.suffix in (".py", ".sh")
}
"""Read at once: by a sweep's last run, the package may have been upgraded or removed."""
_MAX_FILE_USE_BYTES = 4 * 2**20
_FORGET_AFTER_S = 60.0
"""A process that has been silent for so long has ended. If not, it writes its report again."""

_Mib = Annotated[float, Meta(ge=0, le=2**30)]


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


def with_guard(plan: Plan, folder: Path, image_env: Mapping[str, str]) -> Plan:
    """Return the plan with the guard mounted, and first on the job's PYTHONPATH unless it has `guard: false`."""
    own = plan.env.get("PYTHONPATH", image_env.get("PYTHONPATH"))
    env = {"PYTHONPATH": f"{GUARD_DIR}:{own}"} if own else {"PYTHONPATH": GUARD_DIR, "LAUNCH_PYTHONPATH_WAS_UNSET": "1"}
    reports = Mount(str(folder / reporting.REPORTS_FOLDER), f"{GUARD_DIR}/{reporting.REPORTS_FOLDER}")
    mounts = (*plan.mounts, Mount(str(folder), GUARD_DIR, read_only=True), reports)
    return replace(plan, env=plan.env | env if plan.job.guard else plan.env, mounts=mounts)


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
