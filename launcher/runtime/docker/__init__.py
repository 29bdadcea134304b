"""The client of a Docker engine.

Importing the Docker SDK would add a third to every launch. So `client` makes the few plain requests that each run
needs, and `sdk` is loaded only for the rest: pulls, contexts, TLS and proxies.
"""

from launcher.runtime.docker.runtime import Runtime

__all__ = ["Runtime"]
