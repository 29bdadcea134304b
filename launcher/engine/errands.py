"""Short containers of our own. They run no CUDA, so they need no reservation."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from launcher.engine import Engine, asking, ledger
from launcher.engine.paths import on_engine
from launcher.engine.request import gpu_requests


def hand_back(engine: Engine, image: str, folders: Sequence[str], since: float) -> bool:
    """Give the caller what a `user: root` job wrote there since then, or they could not even delete it.

    False if it did not work.
    """
    if os.getuid() == 0 or engine.rootless:
        return True
    mounts = [
        {"Type": "bind", "Source": on_engine(engine, folder), "Target": f"/mnt/{number}"}
        for number, folder in enumerate(folders)
    ]
    written = ["-xdev", "-user", "0", "-mmin", f"-{math.ceil((time.time() - since) / 60) + 1}"]
    chown = ["-exec", "chown", "-h", f"{os.getuid()}:{os.getgid()}", "{}", "+"]
    command = [*(mount["Target"] for mount in mounts), *written, *chown]
    as_root = {"entrypoint": ["find"], "user": "0:0", "environment": {"NVIDIA_VISIBLE_DEVICES": "void"}}
    with asking("hand the job's files back"), _started(engine, image, command, {"Mounts": mounts}, **as_root) as errand:
        return engine.api.wait(errand, timeout=None)["StatusCode"] == 0


def try_gpu(engine: Engine, image: str, uuid: str) -> None:
    """Raises if the engine cannot give a container that card, which only a start can tell."""
    with asking("give a container a GPU"), _started(engine, image, ["true"], {"DeviceRequests": gpu_requests([uuid])}):
        pass


@contextmanager
def _started(engine: Engine, image: str, command: list[str], config: dict[str, Any], **options: Any) -> Iterator[str]:
    host_config = config | {"NetworkMode": "none"}
    container = engine.api.create_container(image, command, host_config=host_config, **options)["Id"]
    try:
        engine.api.start(container)
        yield container
    finally:
        ledger.remove(engine, container)
