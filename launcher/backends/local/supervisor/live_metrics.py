"""Keeps the metrics in a run's record up to date while an attempt runs."""

from collections.abc import Callable
from typing import Any

from launcher.backends.local.supervisor.context import Context
from launcher.backends.local.supervisor.loop import BackgroundTask
from launcher.results.reader import reading_interval


class LiveMetrics:
    """Reads an attempt's metrics regularly, from `start` to `stop`. The last reading is the attempt's own to take."""

    def __init__(self, context: Context, run_id: str) -> None:
        self.reader = context.workspace.metrics_reader(context.recorder[run_id])
        self._context = context
        self._run_id = run_id
        self._started_at: float | None = None
        self._reading = BackgroundTask(context.loop, "read the job's metrics", self._begin, self._on_read)

    def start(self) -> None:
        """Begin to read."""
        self._started_at = self._context.loop.clock.monotonic()
        self._reading.request_later(reading_interval(0))

    def stop(self) -> None:
        """Stop reading, and drop a reading that is under way."""
        self._started_at = None

    def _begin(self) -> Callable[[], dict[str, Any]] | None:
        if self._started_at is None:
            return None
        self._reading.request_later(reading_interval(self._context.loop.clock.monotonic() - self._started_at))
        return self.reader.read

    def _on_read(self, metrics: dict[str, Any]) -> None:
        if self._started_at is not None:
            self._context.recorder.update(self._run_id, metrics=metrics)
