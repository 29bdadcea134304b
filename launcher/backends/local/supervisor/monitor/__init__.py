"""Watches a job's running attempts: what they use, whether they keep to their shares, and whether they are idle."""

from launcher.backends.local.supervisor.monitor.run_monitor import RunMonitor
from launcher.backends.local.supervisor.monitor.sampler import GpuSampler
from launcher.backends.local.supervisor.monitor.usage import GpuUsage

__all__ = ["GpuSampler", "GpuUsage", "RunMonitor"]
