"""This machine: its driver and GPUs, its users, and file locks."""

from launcher.host.model import Gpu, GpuProcess, Host, as_devices

__all__ = ["Gpu", "GpuProcess", "Host", "as_devices"]
