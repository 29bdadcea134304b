"""This machine: its driver and GPUs, users, file locks and child processes."""

from launcher.host.model import Gpu, GpuProcess, Host, as_devices

__all__ = ["Gpu", "GpuProcess", "Host", "as_devices"]
