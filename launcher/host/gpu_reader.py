"""Reads the GPUs with a time limit, since a call to a hung driver never returns."""

import threading
from collections.abc import Callable, Collection

from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.host.nvml import Driver
from launcher.host.snapshot import Host
from launcher.threads import ThreadPool
from launcher.timing import NOTICE_AFTER_S, notices

# Without persistence mode, starting NVML takes up to 3 s for each card.
START_TIMEOUT_S = 45.0
READ_TIMEOUT_S = 15.0


class GpuReader:
    """Takes snapshots of the host for any number of threads. It starts NVML on first use.

    With `optional`, a broken driver reads as a host without GPUs, for work that needs none.
    """

    def __init__(self, optional: bool = False) -> None:
        self._optional = optional
        self._driver: Driver | None = None
        self._in_nvml = threading.Lock()
        self._threads = ThreadPool()

    def read(self, only: Collection[str] | None = None) -> Host:
        """Return the host as it is now. Raises TransientError if the driver does not answer in time.

        With `only`, the cards that have none of these UUIDs are as they were last read.
        """
        try:
            return self._read_in_thread(only, READ_TIMEOUT_S if self._driver else START_TIMEOUT_S)
        except LaunchError as error:
            if not self._optional:
                raise
            logger.info("going on without the GPUs: %s", error)
            return Host()

    def _read_in_thread(self, only: Collection[str] | None, timeout: float) -> Host:
        results: list[Host | Exception] = []
        is_done = threading.Event()

        def read() -> None:
            try:
                self._driver = self._driver or Driver()
                results.append(self._driver.read(only))
            except Exception as error:
                results.append(error)
            finally:
                self._in_nvml.release()
                is_done.set()

        # A thread that hangs keeps the lock, so no more than one ever does.
        if _wait(lambda seconds: self._in_nvml.acquire(timeout=seconds), timeout):
            self._threads.start(read)
            _wait(is_done.wait, timeout)
        if not results:
            message = f"The NVIDIA driver gave no answer within {timeout:g}s."
            hint = "See whether nvidia-smi hangs too, and what dmesg says. The machine may need a reboot."
            raise TransientError(Exit.UNAVAILABLE, "driver", message, hint)
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]


def _wait(wait_for: Callable[[float], bool], timeout: float) -> bool:
    """Wait, and tell the user if that takes long. `notice_if_slow` would start a thread for every sample."""
    if wait_for(min(NOTICE_AFTER_S, timeout)):
        return True
    notices.warning("waiting for %s", "the NVIDIA driver (NVML)")
    return wait_for(max(timeout - NOTICE_AFTER_S, 0))
