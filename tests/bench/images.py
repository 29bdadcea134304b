"""Images of a few megabytes that look like NGC's from the outside."""

import functools
import hashlib
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.bench import programs

NGC_IMAGE = "nvcr.io/nvidia/pyg:23.11-py3"
BASH_IMAGE = "pyg-launch-bench/bash:latest"
ENTRYPOINT = "/opt/nvidia/nvidia_entrypoint.sh"
NGC_ENV = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "NVIDIA_VISIBLE_DEVICES": "all",
    "NVIDIA_REQUIRE_CUDA": "cuda>=9.0",
    "CUDA_VERSION": "12.3.0.001",
}


def ensure(docker, tag, *, env=None, entrypoint=(ENTRYPOINT,), files=None, bash=False):
    """Imports the image unless `tag` is that image already.

    `env` adds to NGC's variables, and None takes one away. `files` maps paths to texts, all executable.
    """
    archive = _archive(bash, files or {})
    changes = [
        *(f"ENV {key}={json.dumps(value)}" for key, value in (NGC_ENV | (env or {})).items() if value is not None),
        f"ENTRYPOINT {json.dumps([entrypoint] if isinstance(entrypoint, str) else entrypoint or [])}",
        "WORKDIR /workspace",
    ]
    label = f"bench.content={hashlib.sha256(archive + repr(changes).encode()).hexdigest()}"
    if not docker.images(tag, filters={"label": label}):
        docker.import_image_from_data(archive, *tag.rsplit(":", 1), changes=[*changes, f"LABEL {label}"])
        docker.inspect_image(tag)
    return tag


def _archive(bash, texts):
    files = {
        **_program("busybox"),
        **(_program("bash") if bash else {}),
        "/usr/local/bin/gpu-alloc": programs.gpu_alloc().read_bytes(),
        "/usr/local/bin/gpu-work": programs.gpu_work().read_bytes(),
        "/etc/passwd": b"root:x:0:0:root:/root:/bin/sh\n",
        "/etc/group": b"root:x:0:\n",
        ENTRYPOINT: b'#!/bin/sh\nexec "$@"\n',
        **{path: text.encode() for path, text in texts.items()},
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(path, content=b"", mode=0o755, **fields):
            entry = tarfile.TarInfo(str(path).lstrip("/"))
            for name, value in {"size": len(content), "mode": mode, **fields}.items():
                setattr(entry, name, value)
            archive.addfile(entry, io.BytesIO(content))

        folders = {folder for path in files for folder in Path(path).parents[:-1]}
        for folder in sorted({*map(str, folders), "/root", "/usr/bin", "/workspace", "/workspace/examples"}):
            add(folder, type=tarfile.DIRTYPE)
        add("/tmp", type=tarfile.DIRTYPE, mode=0o1777)
        for path, content in files.items():
            add(path, content)
        for link in [f"/bin/{applet}" for applet in _applets()] + ["/usr/bin/env"]:
            if link not in files:
                add(link, type=tarfile.SYMTYPE, linkname="/bin/busybox")
    return buffer.getvalue()


@functools.cache
def _program(name):
    """A program of this machine, with the libraries that it needs."""
    path = shutil.which(name)
    libraries = re.findall(r"(/\S+) \(0x", subprocess.run(["ldd", path], capture_output=True, text=True).stdout)
    return {f"/bin/{name}": Path(path).read_bytes(), **{file: Path(file).read_bytes() for file in libraries}}


@functools.cache
def _applets():
    return subprocess.check_output(["busybox", "--list"], text=True).split()
