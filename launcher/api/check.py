"""The verdict on an image, without a job."""

from contextlib import suppress

from launcher.compat import Verdict, described_host, judge
from launcher.engine import Engine, images
from launcher.errors import LaunchError
from launcher.host import Host
from launcher.host.nvml import Driver


def verdict_for(image: str, driver: str | None = None, gpus: tuple[str, ...] = ()) -> tuple[Host, Verdict]:
    """For this host, or for one described by its driver and the names of its GPUs."""
    host = described_host(driver, gpus) if driver else Driver().read()
    local = None
    with suppress(LaunchError):  # Without an engine, the image is judged by its name.
        local = images.find(Engine(), image)
    return host, judge(image, local.env if local else None, host)
