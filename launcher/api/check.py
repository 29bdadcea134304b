"""Judges an image without a job."""

from launcher.compat import Verdict, described_host, judge
from launcher.errors import LaunchError, suppress_and_log
from launcher.host import Host
from launcher.host.gpu_reader import GpuReader
from launcher.runtime.docker import DockerRuntime


def verdict_for(image: str, driver: str | None = None, gpus: tuple[str, ...] = ()) -> tuple[Host, Verdict]:
    """Judge an image on this host, or on one that is described by its driver and the names of its GPUs."""
    host = described_host(driver, gpus) if driver else GpuReader().read()
    local = None
    with suppress_and_log("look at the image, so it is judged by its name", LaunchError):
        local = DockerRuntime().find_image(image)
    return host, judge(image, local.env if local else None, host)
