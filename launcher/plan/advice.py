"""Warnings where a job's command or script counts on other cards than the job gets."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from launcher import diagnosis
from launcher.job import Job
from launcher.job.scripts import all_scripts

_MAX_SCRIPT_BYTES = 1024 * 1024


def device_warnings(job: Job, gpu_count: int) -> Iterator[str]:
    """Yield warnings about the devices that the job's command and its scripts use."""
    command = " ".join([job.command, *job.args] if isinstance(job.command, str) else [*job.command, *job.args])
    texts = {"the command": command} | {script.name: script.text for script in all_scripts(job)}
    for where, text in texts.items() if gpu_count else ():
        yield from diagnosis.device_warnings(text, gpu_count, where)
    if script := _entry_script(job, command):
        source = script.read_text(errors="replace")
        if gpu_count:
            yield from diagnosis.device_warnings(source, gpu_count, script.name)
        if job.torchrun and diagnosis.spawns_workers(source):
            yield f"{script.name} spawns its own workers, and under torchrun each process will; drop torchrun"


def _entry_script(job: Job, command: str) -> Path | None:
    named = re.search(r"""-m\s+([\w.]+)|([^\s'"=]+\.py)\b""", command)
    if not named:
        return None
    script = job.on_host(os.path.join(job.workdir, named[2] or named[1].replace(".", "/") + ".py"))
    if script is None:
        return None
    readable = os.path.isfile(script) and os.access(script, os.R_OK)
    return script if readable and script.stat().st_size <= _MAX_SCRIPT_BYTES else None
