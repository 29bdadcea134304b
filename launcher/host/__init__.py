"""This machine: its driver and GPUs, its users, and its files."""

from launcher.host.snapshot import Gpu, GpuProcess, Host, as_devices

__all__ = ["Gpu", "GpuProcess", "Host", "as_devices"]
