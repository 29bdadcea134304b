"""The ways to get one of PyG's compiled extensions for the image's torch, and the test of whether it works.

PyPI has only their sources. Those import torch while they are built, and leave the CUDA kernels out where they see no
card, as in any build: setup.py of https://github.com/rusty1s/pytorch_scatter and its kin, and of pyg-team/pyg-lib.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import pip_tool

NAMES = ("torch-scatter", "torch-sparse", "torch-cluster", "torch-spline-conv", "pyg-lib")
"""torch-sparse imports torch-scatter without declaring it, so it comes after it."""

# https://pytorch-geometric.readthedocs.io/en/latest/install/installation.html
_WHEELS = "https://data.pyg.org/whl/torch-{release}.0+{platform}.html"
_PYG_LIB = "git+https://github.com/pyg-team/pyg-lib.git@{tag}"
# The first torch that each release of pyg-lib is chosen for, after the table in that tag's README.
_PYG_LIB_TAGS = (((2, 12), "0.8.0"), ((2, 9), "0.6.0"), ((2, 6), "0.5.0"), ((0, 0), "0.4.0"))
_IN_A_PATH = re.compile(
    r"(?i)/(?:py)?(torch[-_](?:scatter|sparse|cluster|spline[-_]conv)|pyg[-_]lib)(?:-\d|(?![\w-]|/(?!archive/)\w))"
)
_LOCAL_VERSION = re.compile(r"(?<=[0-9])\+[\w.]+")
# `torch.cuda.get_arch_list` is empty without a card.
_ASK_TORCH = """
import json, torch
flags = torch._C._cuda_getArchFlags() if torch.version.cuda else ""
print(json.dumps([torch.__version__, torch.version.cuda or "", flags or ""]))
"""
_ASK_EXTENSION = """
import importlib, sys, torch
built_for = importlib.import_module(sys.argv[1]).cuda_version
if torch.version.cuda and (built_for() if callable(built_for) else built_for) == -1:
    sys.exit("it has no CUDA kernels")
"""


class Torch(NamedTuple):
    """What the image's torch says of itself."""

    version: str
    cuda: str
    """Empty for a CPU build."""
    arch_flags: str
    """Like `sm_80 sm_90 compute_90`."""

    @property
    def release(self) -> str:
        """Like `2.4`. It is empty for NGC's builds, like 2.1.0a0+32f93b1, and for all others that no wheel fits."""
        found = re.fullmatch(r"([0-9]+\.[0-9]+)\.[0-9]+(?:\.post[0-9]+)?(?:\+(?:cpu|cu[0-9]+))?", self.version)
        return found[1] if found else ""

    @property
    def platform(self) -> str:
        """Like `cu121` or `cpu`."""
        return f"cu{self.cuda.replace('.', '')}" if self.cuda else "cpu"

    @property
    def has_nvcc(self) -> bool:
        """Whether CUDA code can be compiled for it."""
        return bool(self.cuda) and (_cuda_home() / "bin/nvcc").exists()


class Way(NamedTuple):
    """A way to get an extension."""

    name: str
    lines: Sequence[str] = ()
    """Without any, pip installs it with the other packages."""
    options: Sequence[str] = ()
    compiles: bool = False
    obstacle: str = ""
    """Why it cannot even be tried."""
    keeps_what_is_there: bool = False


def ask_torch() -> Torch | str:
    """Return the facts of the installed torch, or the error of its import."""
    ok, said = _python(_ASK_TORCH)
    return Torch(*json.loads(said)) if ok else said


def named_in(line: str) -> str:
    """Return the extension that a line asks for by name, path or URL, or an empty text."""
    name, found = pip_tool.name_in(line), _IN_A_PATH.search(line)
    if name not in NAMES and found and not pip_tool.options_in([line]) and (not name or line.endswith(".whl")):
        name = pip_tool.canonical(found[1])
    return name if name in NAMES else ""


def is_direct(line: str) -> bool:
    """Tell whether a line says where its package is."""
    return "/" in line.partition(";")[0]


def for_any_torch(line: str) -> str:
    """Drop what `pip freeze` adds to a version, as in 2.1.2+pt24cu121: it names the torch of another machine."""
    return line if is_direct(line) else _LOCAL_VERSION.sub("", line)


def architectures(capabilities: Sequence[str], arch_flags: str) -> str:
    """Return TORCH_CUDA_ARCH_LIST for these cards, or without any for all that torch is built for.

    Each card gets the newest of torch's own that it can run, since the image's nvcc may not know the card's.
    """
    known = {divmod(int(number), 10) for number in re.findall(r"sm_([0-9]+)", arch_flags)}
    cards = [tuple(map(int, each.split("."))) for each in capabilities]
    chosen = {max(each for each in known if each <= card) for card in cards if card >= min(known)} or known
    return ";".join(f"{major}.{minor}" for major, minor in sorted(chosen)) + "+PTX"


def ways(name: str, asked: Sequence[str], options: Sequence[str], torch: Torch) -> Iterator[Way]:
    """Yield the ways to get an extension as these lines ask for it, the quickest first."""
    if any(map(is_direct, asked)):
        compiles = not any(".whl" in line for line in asked)
        obstacle = _missing_tool(torch) if compiles else ""
        yield Way("the file or URL that is named", [*options, *asked], ["--no-build-isolation"], compiles, obstacle)
        return
    is_offline = "--no-index" in options
    yield Way("the image's copy", asked, ["--no-index", "--only-binary=:all:"], keeps_what_is_there=True)
    yield Way("a wheel from your indexes and links", [*options, *asked], ["--only-binary=:all:"])
    page = _WHEELS.format(release=torch.release, platform=torch.platform)
    obstacle = "`pip` has --no-index" if is_offline else "" if torch.release else "there is none for this torch"
    found_there = ["--no-index", f"--find-links={page}", "--only-binary=:all:", "--retries=2", "--timeout=20"]
    yield Way("PyG's wheel", asked, found_there, obstacle=obstacle)
    obstacle = _missing_tool(torch)
    if name == "pyg-lib" and not is_offline:  # PyPI does not have it.
        asked = [f"pyg-lib @ {_PYG_LIB.format(tag=_pyg_lib_tag(asked, torch))}"]
        obstacle = _missing_tool(torch, "cmake", "git")
    from_source = ["--no-build-isolation", f"--no-binary={name}", "--no-cache-dir"]
    yield Way("a build from source", [*options, *asked], from_source, True, obstacle)


def fault(name: str, version: str, torch: Torch) -> str:
    """Say why the installed extension is of no use with this torch. The text is empty if it works."""
    made_for = re.search(r"\+pt([0-9])([0-9]+)", version)
    # Such a wheel may well be imported, and crash in its first call.
    if made_for and f"{made_for[1]}.{made_for[2]}" != torch.release:
        return f"{version} is for the release {made_for[1]}.{made_for[2]} of torch"
    with tempfile.TemporaryDirectory() as folder:
        # A build has no driver. The CUDA toolkit's stub lets a library load that is linked to it.
        Path(folder, "libcuda.so.1").symlink_to(_cuda_home() / "lib64/stubs/libcuda.so")
        libraries = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), folder]))
        ok, said = _python(_ASK_EXTENSION, name.replace("-", "_"), LD_LIBRARY_PATH=libraries)
    return "" if ok or (torch.cuda and "libcuda.so.1: cannot open" in said) else said


def _cuda_home() -> Path:
    """Find the toolkit as torch.utils.cpp_extension does, which cannot be imported with every setuptools."""
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return Path(named) if named else Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").parents[1]


def _pyg_lib_tag(asked: Sequence[str], torch: Torch) -> str:
    named = re.search(r"==\s*([0-9]+\.[0-9]+\.[0-9]+)", " ".join(line.partition(";")[0] for line in asked))
    release = tuple(map(int, re.findall(r"[0-9]+", torch.version)[:2]))
    return named[1] if named else next(tag for first, tag in _PYG_LIB_TAGS if release >= first)


def _missing_tool(torch: Torch, *more: str) -> str:
    tools = [(os.environ.get("CXX") or "c++").split()[0], *more]
    missing = ["nvcc"] * bool(torch.cuda and not torch.has_nvcc) + [tool for tool in tools if not shutil.which(tool)]
    return f"the image has no {', '.join(missing)}" if missing else ""


def _python(script: str, *arguments: str, **variables: str) -> tuple[bool, str]:
    """Run a script, and return whether it has succeeded, with the last line of its output or else of its error."""
    command = [sys.executable, "-B", "-c", script, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace", env={**os.environ, **variables})
    lines = (ended.stderr if ended.returncode else ended.stdout).strip().splitlines()
    # torch wraps the loader's error, which names the symbol or the GLIBC that is missing.
    errors = [line for line in lines if ended.returncode and re.match(r"\w+Error: ", line)]
    return ended.returncode == 0, (errors[:1] or lines[-1:] or [f"Python exits with {ended.returncode}"])[0]
