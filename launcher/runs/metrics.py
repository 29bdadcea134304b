"""Reads the metrics that a job has written into its output folder."""

import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.errors import suppress_and_log
from launcher.runs.record import Record

_MAX_BYTES = 64 * 1024


def read_metrics(run: Record) -> dict[str, Any]:
    """Return the plain values of the run's metrics.json, with nested ones under dotted names."""
    file = Path(run.output_dir, "metrics.json")
    with suppress_and_log(f"read {file}", OSError, ValueError, RecursionError):
        # An older file is from the run whose folder this one has resumed.
        if os.path.isfile(file) and file.stat().st_size <= _MAX_BYTES and file.stat().st_mtime >= run.submitted_at:
            return _flatten(json.loads(file.read_bytes()), "")
    return {}


def with_metrics(run: Record) -> Record:
    """Return the run with its metrics, if it has started."""
    return replace(run, metrics=read_metrics(run)) if run.started_at else run


def _flatten(value: Any, prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, each in value.items() if isinstance(value, dict) else ():
        if isinstance(each, dict):
            values |= _flatten(each, f"{prefix}{key}.")
        elif not isinstance(each, list):
            values[prefix + key] = str(each) if isinstance(each, float) and not math.isfinite(each) else each
    return values
