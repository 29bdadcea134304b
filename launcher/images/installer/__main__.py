"""Installs the lines of plan.json, with extensions that work, and notes in state.json what the image has gained.

The argument is `packages`, or `projects` for the build that follows it. Where `packages` finds itself on top of an
earlier install, it goes on only as long as the result is that of a fresh one.
"""

from __future__ import annotations

import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import START_AFRESH, extensions, pip_tool
from .extensions import Torch, Way
from .pip_tool import Outcome, name_in

_STATE = Path("state.json")
# pip would replace NVIDIA's builds of these with PyPI's to satisfy some other package.
_PINNED = ("torch", "torch-geometric", "torchvision", "triton")
_STOPPED_AT = re.compile(rf"(?m)^Collecting ([^\n]*?)(?: \(from [^\n]*)?\n[^\n]*{pip_tool.UNDECIDED}")


class Installation:
    """The image's packages, while lines are installed into it."""

    def __init__(self, plan: dict[str, Any], state: dict[str, Any]) -> None:
        self.lines = [extensions.for_any_torch(each) if extensions.named_in(each) else each for each in plan["lines"]]
        self.lines = [line for line in self.lines if not extensions.named_in(line) or _applies(line)]
        self.base_id: str = plan["base_id"]
        self.base: dict[str, str] = state["base"] if state else pip_tool.versions()
        self.added: dict[str, str] = state.get("added", {})
        self.chosen: dict[str, str] = state.get("chosen", {})
        """The extensions that are needed, with their versions. One that pip is about to install has none yet."""
        self.compiled_for: list[str] | None = state.get("compiled_for")
        self.capabilities: list[str] = plan["capabilities"]
        self._numpy_majors: list[str] = plan["numpy_majors"]
        self._torch: Torch | None = None
        self._ways: dict[str, Iterator[Way]] = {}
        self._untested: dict[str, Way] = {}
        self._failures: dict[str, list[str]] = {}

    def save(self) -> None:
        """Leave what a later build on top of this one must know."""
        keys = ("base_id", "base", "added", "chosen", "compiled_for")
        _STATE.write_text(json.dumps({key: getattr(self, key) for key in keys}))

    def pins(self) -> list[str]:
        """Return the constraints. What is compiled against one major version of NumPy fails with another."""
        versions = {name: self.base[name] for name in _PINNED if name in self.base}
        if self.chosen and "torch" in self.added:
            versions["torch"] = self.added["torch"]
        numpy = self.base.get("numpy", "").partition(".")[0]
        if numpy in self._numpy_majors:
            versions["numpy"] = f"{numpy}.*"
        return [f"{name}=={version}" for name, version in {**versions, **self.chosen}.items() if version]

    def install(self, *options: str) -> Outcome:
        """Install the lines. Whenever pip comes upon an extension it stops, and starts again once that is there."""
        for line in self.lines:
            self._need(extensions.named_in(line), line)
        while True:
            names = map(extensions.named_in, self.lines)
            lines = [name if self.chosen.get(name) else line for name, line in zip(names, self.lines)]
            outcome = self._pip(lines, [*self.pins(), *self._stops()], *options)
            stopped = _STOPPED_AT.search(outcome.output)
            conflicts = set(re.findall(r"\(constraint\) ([\w-]+)", outcome.output)) - set(self.chosen)
            for name in set(outcome.installed).intersection(extensions.NAMES):
                self._need(name, name)
            if outcome.ok:
                if all(map(self._works, sorted(self._untested, key=extensions.NAMES.index))):
                    return outcome
            elif stopped and name_in(stopped[1]) not in self.chosen:
                self._need(name_in(stopped[1]), extensions.for_any_torch(stopped[1]))
            elif conflicts.intersection(extensions.NAMES):
                for name in conflicts.intersection(extensions.NAMES):
                    self._need(name, None)
            else:
                return outcome

    def _stops(self) -> list[str]:
        """Return the constraints that stop pip. Before 21.1 it refuses them, so what it installs is tested later."""
        if tuple(map(int, re.findall(r"[0-9]+", self.base.get("pip", "99"))[:2])) < (21, 1):
            return []
        return [f"{name} @ {pip_tool.UNDECIDED}pyg/{name}.zip" for name in extensions.NAMES if name not in self.chosen]

    def _pip(self, lines: Sequence[str], pins: Sequence[str], *options: str, quiet: bool = False) -> Outcome:
        outcome = pip_tool.install(lines, pins, *options, quiet=quiet)
        self.added.update(outcome.installed)
        return outcome

    def _need(self, name: str, requirement: str | None) -> None:
        """Get an extension. Without a requirement, a package names its URL or it is a project, so pip installs it."""
        if not name or name in self.chosen:
            return
        torch = self._torch = self._torch or self._find_torch(name)
        if name == "torch-sparse":
            self._need("torch-scatter", "torch-scatter")
        if requirement is None:
            self._ways[name] = iter([Way("the file or URL that is named", compiles=True)])
        else:
            asked = [line for line in self.lines if extensions.named_in(line) == name] or [requirement]
            self._ways[name] = extensions.ways(name, asked, pip_tool.options_in(self.lines), torch)
        self._take_next_way(name)

    def _find_torch(self, extension: str) -> Torch:
        """Return the torch to compile for, and set the variables that the extensions' setup.py read."""
        asked = [line for line in self.lines if name_in(line) == "torch"]
        if asked and "torch" not in self.base and not self._pip([*pip_tool.options_in(self.lines), *asked], []).ok:
            sys.exit(1)
        torch = extensions.ask_torch()
        if isinstance(torch, str):
            sys.exit(f"{extension} needs a torch that can be imported: {torch}")
        for variable in ("FORCE_CUDA", "FORCE_ONLY_CPU", "FORCE_ONLY_CUDA"):
            os.environ.pop(variable, None)
        if torch.has_nvcc:
            os.environ["FORCE_CUDA"] = "1"
            os.environ["TORCH_CUDA_ARCH_LIST"] = extensions.architectures(self.capabilities, torch.arch_flags)
        return torch

    def _take_next_way(self, name: str) -> None:
        """Install an extension in the first of its remaining ways that succeeds, or end the build."""
        assert self._torch
        failures = self._failures.setdefault(name, [])
        self.chosen.pop(name, None)
        for way in self._ways[name]:
            present = self.added.get(name) or self.base.get(name, "")
            if way.keeps_what_is_there and not present:
                continue
            if way.obstacle:
                failures.append(f"{way.name}: {way.obstacle}")
                continue
            options = ["--no-deps", *way.options]
            if present and not way.keeps_what_is_there:
                pip_tool.run("uninstall", "--yes", name, quiet=True)
                options.append("--ignore-installed")  # pip cannot remove what a distribution has installed.
            if way.compiles:
                print(f"Extension {name}: compiling it for torch {self._torch.version}, which takes minutes")
                self.compiled_for = self.capabilities if self._torch.cuda else None
            outcome = Outcome(True, "")
            if way.lines:
                outcome = self._pip(way.lines, [], *options, quiet=not way.compiles)
            if outcome.ok:
                kept = present if way.keeps_what_is_there else ""
                self.chosen[name], self._untested[name] = outcome.installed.get(name, kept), way
                return
            failures.append(f"{way.name}: {_reason(outcome)}")
        sys.exit("\n  ".join([f"No {name} works with torch {self._torch.version}:", *failures]))

    def _works(self, name: str) -> bool:
        """Test an extension, now that what it imports is there. One that fails is replaced."""
        assert self._torch
        way = self._untested.pop(name)
        version = self.chosen[name] = self.chosen[name] or self.added.get(name, "")
        fault = extensions.fault(name, version, self._torch)
        if fault:
            self._failures[name].append(f"{way.name}: {fault}")
            self._take_next_way(name)
        else:
            print(f"Extension {name} {version} works with torch {self._torch.version}: {way.name}")
        return not fault


def _applies(line: str) -> bool:
    from pip._vendor.packaging.markers import Marker  # type: ignore[import-not-found,unused-ignore]

    marker = line.partition(";")[2].partition(" --")[0]
    return not marker.strip() or bool(Marker(marker).evaluate())


def _reason(outcome: Outcome) -> str:
    """Say in a few words why pip has not installed an extension."""
    unreachable = re.search(r"(?:NewConnection|NameResolution|\w+Timeout|Proxy|SSL)Error", outcome.output)
    if "No matching distribution" in outcome.output:
        return f"the server cannot be reached ({unreachable[0]})" if unreachable else "there is none that fits"
    errors = re.findall(r"(?m)^.*(?:error|ERROR|Error): .*", outcome.output)
    return next((line for line in errors if "subprocess-exited" not in line), "pip has failed").strip()


def _install_packages(image: Installation) -> bool:
    """Install the lines, unless that is on top of an earlier install and would differ from a fresh one."""
    earlier, extensions_before = dict(image.added), set(image.chosen)
    if image.compiled_for not in (None, image.capabilities):
        _start_afresh("an extension was compiled for other cards")
    # pip keeps what it has from a URL as long as the version is the same, though the branch or the file has changed.
    from_urls = _from_urls(image, earlier)
    needs = _requirements_of(from_urls)
    if from_urls:
        pip_tool.run("uninstall", "--yes", *from_urls, quiet=True)
    outcome = image.install()
    if not outcome.ok:
        if any(f"(constraint) {name}==" in outcome.output for name in extensions_before):
            _start_afresh("another version of an extension is needed")
        return False
    changed = [name for name in earlier if image.added[name] != earlier[name]]
    if changed or needs != _requirements_of(from_urls):
        _start_afresh(f"{', '.join(changed) or 'what a URL gives'} must change")
    # What the image had itself stays, as in a fresh install. All else is as new as the lines allow.
    kept = [name for name in earlier if name not in image.chosen and name not in from_urls]
    if kept:
        lines = [line for line in image.lines if name_in(line) in ("", *image.added) and not extensions.named_in(line)]
        floors = [f"{name}>={version.partition('+')[0]}" for name, version in image.added.items()]
        has_hashes = any("--hash" in line for line in lines)  # Then all versions are fixed.
        newer = not has_hashes and pip_tool.install([*lines, *kept], [*image.pins(), *floors], "--upgrade", quiet=True)
        if newer and (not newer.ok or newer.installed.items() - image.added.items()):
            _start_afresh(f"{', '.join(newer.installed) or 'a package'} has a newer release")
    return True


def _from_urls(image: Installation, names: dict[str, str]) -> list[str]:
    """Return those of these packages that come from a URL."""
    if not names or not any("://" in line for line in set(image.lines) - set(pip_tool.options_in(image.lines))):
        return []
    lines = pip_tool.run("freeze", quiet=True).output.splitlines()
    return sorted({name_in(line) for line in lines if " @ " in line} & names.keys() - image.chosen.keys())


def _requirements_of(names: Sequence[str]) -> list[str]:
    return re.findall(r"(?m)^Requires:.*", pip_tool.run("show", *names, quiet=True).output) if names else []


def _start_afresh(reason: str) -> NoReturn:
    sys.exit(f"{START_AFRESH}: {reason}")


def _install_projects(image: Installation) -> bool:
    """Try the image's own build tools first: they need no index, and a setup.py may import the image's torch."""
    # PEP 517 keeps the metadata out of the project's folder, which the mount hides. The copy has no .git for a version.
    os.environ.update(SETUPTOOLS_SCM_PRETEND_VERSION="0.0.0", PIP_USE_PEP517="1")
    started = time.time()
    first = image.install("--no-build-isolation", "--check-build-dependencies")
    if first.ok or image.install().ok:
        pip_tool.forget_logins_of_dependencies(started)
        return True
    print("Before that, with the build tools of the image:", *first.output.splitlines()[-14:], sep="\n")
    return False


def _release_extensions(folder: Path) -> None:
    """Keep the image's constraints, but for those of extensions: they may name a copy that does not work."""
    files = os.environ.get("PIP_CONSTRAINT", "").split()
    for index, file in enumerate(files):
        lines = Path(file).read_text("utf-8").splitlines() if os.path.isfile(file) else []
        if any(map(extensions.named_in, lines)):
            files[index] = str(folder / f"constraints-{index}.txt")
            Path(files[index]).write_text("\n".join(each for each in lines if not extensions.named_in(each)), "utf-8")
            os.environ["PIP_CONSTRAINT"] = " ".join(files)


def main(stage: str) -> None:
    """Install the plan of a stage, and exit with 1 if that fails."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # pip's cache spares its later starts the downloads, and may hold logins. Its output is read, so it must be whole.
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("PIP_NO_CACHE_DIR", None)
        os.environ.update(PIP_CACHE_DIR=folder, PIP_DISABLE_PIP_VERSION_CHECK="1", PIP_EXISTS_ACTION="w", PIP_QUIET="0")
        _release_extensions(Path(folder))
        plan = json.loads(Path("plan.json").read_text())
        state = json.loads(_STATE.read_text()) if _STATE.exists() else {}
        if state.get("base_id") != plan["base_id"]:  # The base may itself be an image of some job's packages.
            state = {}
        image = Installation(plan, state)
        ok = _install_projects(image) if stage == "projects" else _install_packages(image)
    if not ok:
        sys.exit(1)
    pip_tool.forget_logins([Path(), Path(sys.prefix)])
    image.save()


if __name__ == "__main__":
    main(sys.argv[1])
