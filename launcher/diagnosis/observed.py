"""Puts into one line what the launcher itself saw of a failed attempt, whatever its output says."""

import shutil
from collections.abc import Iterator, Mapping

from launcher.diagnosis.evidence import Evidence
from launcher.errors import suppress_and_log
from launcher.units import format_size

_PACKAGES = ("python", "torch", "torch_geometric")


def describe_observed(evidence: Evidence, packages: Mapping[str, str], output_dir: str) -> str:
    """Name the attempt's cards and their memory, its RAM and disk, and the versions that it ran with."""
    driver = evidence.gpus and evidence.host and evidence.host.driver
    versions = [evidence.image, *(f"{name} {packages[name]}" for name in _PACKAGES if name in packages)]
    parts = _cards(evidence), _ram_and_disk(evidence, output_dir), [*versions, f"driver {driver}" if driver else ""]
    return "; ".join(text for part in parts if (text := ", ".join(filter(None, part))))


def _cards(evidence: Evidence) -> Iterator[str]:
    yield from [f"cuda:{number} = {gpu}" for number, gpu in enumerate(evidence.gpus)] or ["no GPU"]
    figures = {"peak {}": evidence.peak_mib, "share {}": evidence.share_mib, "{} free": evidence.free_mib}
    yield from (words.format(format_size(mib)) for words, mib in figures.items() if mib is not None)


def _ram_and_disk(evidence: Evidence, output_dir: str) -> Iterator[str]:
    if evidence.ram_mib:
        yield f"RAM limit {format_size(evidence.ram_mib)}"
    if evidence.oom_killed:
        yield "the kernel killed a process for lack of RAM"
    with suppress_and_log("measure the output's disk", OSError):
        yield f"{format_size(shutil.disk_usage(output_dir).free // 2**20)} free on the output's disk"
