"""Writes `run.json`, so that an output folder that is found a year later says what made it."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from launcher import __version__
from launcher.job.command import fill, run_as_shell_line
from launcher.project import storage
from launcher.runs.record import Record

NAME = "run.json"
_MARK = b'{\n  "made_by": "pyg-launch '


def write(run: Record, packages: Mapping[str, str]) -> None:
    """Write the file into a run's output folder, unless the job has put one of its own there."""
    file, values = Path(run.output_dir, NAME), run.parameters | {"job.id": run.id}
    if os.path.lexists(file) and not is_ours(file):
        return
    facts = {
        "made_by": f"pyg-launch {__version__}",
        "id": run.id,
        "name": run.name,
        "submitted_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(run.submitted_at)),
        "command": run_as_shell_line(run.job, values),
        "parameters": run.parameters,
        "env": {name: fill(value, values) for name, value in run.job.env.items()},
        "image": run.image,
        "image_digest": run.image_digest,
        "code_hash": run.code_hash,
        "git_commit": run.git_commit,
        "git_dirty": run.git_dirty,
        "gpus": [gpu.name for gpu in run.gpus],
        "driver": run.driver,
        "packages": dict(sorted(packages.items())),
    }
    storage.write(file, json.dumps(facts, indent=2).encode() + b"\n")


def is_ours(file: str | Path) -> bool:
    """Tell whether a file is one that `write` has written."""
    if os.path.basename(file) != NAME or not os.path.isfile(file):
        return False
    with open(file, "rb") as stream:
        return stream.read(len(_MARK)) == _MARK
