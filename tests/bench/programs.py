"""Compiles the stand-ins in c/, once for each state of their sources."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
SOURCES = Path(__file__).parent / "c"


@functools.cache
def _compiled(source, name, *flags):
    digest = hashlib.sha256((SOURCES / source).read_bytes() + (SOURCES / "host.h").read_bytes()).hexdigest()
    program = REPOSITORY / ".bench" / digest[:12] / name
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        draft = program.with_name(f"draft-{os.getpid()}")
        subprocess.run(["gcc", "-O2", "-Wall", *flags, "-o", draft, SOURCES / source], check=True)
        draft.replace(program)
    return program


def driver():
    return _compiled("driver.c", "libnvidia-ml.so.1", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")


def libcuda():
    return _compiled("libcuda.c", "libcuda.so.1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")


def hook():
    return _compiled("hook.c", "hook", "-static", "-s")


def gpu_work():
    return _compiled("gpu-work.c", "gpu-work", "-static", "-s")


def gpu_alloc():
    return _compiled("gpu-alloc.c", "gpu-alloc", "-static", "-s")
