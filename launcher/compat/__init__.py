"""Whether an image can use a host's GPUs, judged from values alone and before any pull."""

from launcher.compat.gpu_models import described_host
from launcher.compat.verdict import GpuVerdict, Verdict, judge

__all__ = ["GpuVerdict", "Verdict", "described_host", "judge"]
