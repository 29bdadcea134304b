"""The guard's end of the files that it shares with the supervisor. `launcher.guard.folder` describes their fields."""

from __future__ import annotations

import json
import os
import time
import zlib
from typing import Any

from .reporting import REPORTS, log_error

LIMITS_FILE = "limits.json"
REPORT_SUFFIX = ".report"
MAX_REPORT_BYTES = 64 * 1024

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_LIMITS = os.path.join(_FOLDER, LIMITS_FILE)

USUAL_CONTEXT_MIB = 512
"""Stands for a process's CUDA context until the supervisor has measured that."""


def read_limits() -> dict[str, Any] | None:
    """Return what the supervisor has published, or None if that cannot be read."""
    try:
        with open(_LIMITS, "rb") as file:
            return dict(json.load(file))
    except (OSError, ValueError) as error:
        log_error(f"cannot read the limits: {error!r}")
        return None


def unpack_report(data: bytes) -> bytes | None:
    """Return the JSON in a report's file, or None if it was read in the middle of a write."""
    checksum, _, text = data.partition(b"\n")[0].partition(b" ")
    return text if checksum == b"%d" % zlib.crc32(text) and text else None


class Reports:
    """This process's report, and those of the job's other processes."""

    def __init__(self) -> None:
        self._name = f"{os.getpid()}-{os.urandom(4).hex()}{REPORT_SUFFIX}"
        self._started_at = time.time()
        self._others: dict[str, dict[str, Any]] = {}

    def write(self, cards: dict[str, dict[str, Any]], keeps_cache: bool, has_ended: bool) -> None:
        """Overwrite the report in place: renaming a new file over it would go to the disk every time."""
        times = {"started_at": self._started_at, "written_at": time.time(), "has_ended": has_ended}
        text = json.dumps({"pid": os.getpid(), "cards": cards, "keeps_cache": keeps_cache, **times}).encode()
        try:
            file = os.open(os.path.join(REPORTS, self._name), os.O_WRONLY | os.O_CREAT)
            try:
                os.fchmod(file, 0o644)
                os.write(file, b"%d %s\n" % (zlib.crc32(text), text))
            finally:
                os.close(file)
        except OSError as error:
            log_error(f"cannot write the report: {error!r}")

    def others(self) -> list[dict[str, dict[str, Any]]]:
        """Return the figures, by card, of each other process that still runs."""
        try:
            names = [name for name in os.listdir(REPORTS) if name.endswith(REPORT_SUFFIX) and name != self._name]
            found = {name: self._read(name) for name in names if _is_running(name.partition("-")[0])}
            self._others = {name: report for name, report in found.items() if report}
        except OSError as error:
            log_error(f"cannot read the other processes' reports: {error!r}")
        return [report["cards"] for report in self._others.values() if not report["has_ended"]]

    def _read(self, name: str) -> dict[str, Any] | None:
        with open(os.path.join(REPORTS, name), "rb") as file:
            text = unpack_report(file.read(MAX_REPORT_BYTES))
        return dict(json.loads(text)) if text else self._others.get(name)


def _is_running(pid: str) -> bool:
    return os.path.exists(f"/proc/{pid}/exe")  # A zombie has none.
