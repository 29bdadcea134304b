"""The runtime interface, implemented with the Docker SDK."""

from launcher.runtime.docker.runtime import DockerRuntime

__all__ = ["DockerRuntime"]
