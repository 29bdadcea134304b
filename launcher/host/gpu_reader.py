"""Reads the GPUs with a time limit, since a call to a hung driver never returns."""

import threading

from launcher.errors import Exit, LaunchError, TransientError, logger
from launcher.host.model import Host
from launcher.host.nvml import Driver
from launcher.timing import notice_if_slow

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

    def read(self) -> Host:
        """Return the host as it is now. Raises TransientError if the driver does not answer in time."""
        try:
            with notice_if_slow("the NVIDIA driver (NVML)"):
                return self._read_in_thread(READ_TIMEOUT_S if self._driver else START_TIMEOUT_S)
        except LaunchError as error:
            if not self._optional:
                raise
            logger.info("going on without the GPUs: %s", error)
            return Host()

    def _read_in_thread(self, timeout: float) -> Host:
        results: list[Host | Exception] = []

        def read() -> None:
            try:
                self._driver = self._driver or Driver()
                results.append(self._driver.read())
            except Exception as error:
                results.append(error)
            finally:
                self._in_nvml.release()

        # A thread that hangs keeps the lock, so no more than one ever does.
        if self._in_nvml.acquire(timeout=timeout):
            thread = threading.Thread(target=read, daemon=True)
            thread.start()
            thread.join(timeout)
        if not results:
            message = f"The NVIDIA driver gave no answer within {timeout:g}s."
            hint = "See whether nvidia-smi hangs too, and what dmesg says. The machine may need a reboot."
            raise TransientError(Exit.UNAVAILABLE, "driver", message, hint)
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]
