"""Each function yields what is wrong after a soak."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.soak.edits import Edits
from benchmarks.stage import Stage
from launcher.runs.log import LogReader, Stream
from launcher.runs.paths import RunFolder

Record = dict[str, Any]
Outages = list[tuple[float, float]]
_SECONDS_TO_NOTICE = 10


def runs_of(record: Record) -> list[Record]:
    return record.get("runs") or [record]


def wrote(run: Record, name: str) -> list[str]:
    file = Path(run["output_dir"], name)
    return file.read_text().splitlines() if file.exists() else []


def host_faults(box: Stage, records: list[Record]) -> Iterator[str]:
    yield from (f"overbooked: {event}" for event in box.referee().refused)
    yield from (f"leaked: container {each['Names']}, {each['State']}" for each in box.docker.containers(all=True))
    yield from (f"leaked: {file}" for file in Path(box.env["LAUNCH_HOST_DIR"]).glob("*/*"))
    yield from (f"leaked: process {pid}" for pid in box.processes())
    recorded = {Path(run["output_dir"]) for record in records for run in runs_of(record)}
    for file in box.root.glob("home-*/state/**/began"):
        if file.parent not in recorded:
            yield f"ran without a record: {file.read_text()}"
    for file in [*box.root.glob("home-*/state/runs/*/debug.log"), *box.root.glob("**/commands.log")]:
        _, traceback, rest = file.read_text().partition("Traceback")
        if traceback:
            yield f"crashed, in {file}: {traceback}{rest[:3000]}"


def record_faults(record: Record, outages: Outages) -> Iterator[str]:
    runs = runs_of(record)
    if (record["state"] == "succeeded") != all(run["state"] == "succeeded" for run in runs):
        yield f"untrue: sweep {record['id']} is {record['state']}, its runs {[run['state'] for run in runs]}"
    for run in runs:
        if not _is_true(run, outages):
            keys = (
                "id",
                "state",
                "exit_code",
                "exit_source",
                "error",
                "diagnosis",
                "warnings",
                "finished_at",
            )
            said = {key: run.get(key) for key in keys}
            yield f"untrue: {said}; the job wrote {wrote(run, 'began')} and {wrote(run, 'ended')}"
        # A record warns where its log may have a gap.
        elif wrote(run, "ended") and not any("the log may" in warning for warning in run["warnings"]):
            state_dir = run["output_dir"].rpartition("/runs/")[0]
            frames = LogReader(RunFolder(state_dir, run["id"]).log).frames()
            log = b"".join(data for stream, data in frames if stream is Stream.STDOUT)
            if log not in [f"this is {run['id']}\n".encode() * (1 + more) for more in range(run["preemptions"] + 1)]:
                yield f"untrue: the log of {run['id']} holds {log!r}"


def _is_true(run: Record, outages: Outages) -> bool:
    began, ended, code = wrote(run, "began"), wrote(run, "ended"), run["exit_code"]
    if run["preemptions"] and max(len(began), len(ended)) <= run["attempts"]:  # The last attempt counts.
        began, ended = began[-1:], ended[-1:]
    as_placed = [f"{run['id']} {','.join(gpu['uuid'] for gpu in run['gpus'])}"]
    in_outage = any(down <= run["finished_at"] <= up + _SECONDS_TO_NOTICE for down, up in outages)
    if run["diagnosis"] and run["diagnosis"]["cause"] == "engine_restart":
        return in_outage and run["state"] == "failed" and (began in ([], as_placed) or run["preemptions"])
    return (began, ended, run["state"]) == (as_placed, [str(code)], "failed" if code else "succeeded")


def is_edited(run: Record) -> bool:
    return str(run["code_hash"]).endswith("-edited")


def file_faults(records: list[Record], edits: Edits, typed_at: dict[str, float]) -> Iterator[str]:
    """Each run that came to its end must have read its own file and its submitted code, and its line must arrive."""
    tables = (project / "results.csv" for project in edits.projects)
    lines = Counter(line for table in tables if table.exists() for line in table.read_text().splitlines())
    for record in records:
        state_dir = record["output_dir"].rpartition("/runs/")[0]
        frozen = json.loads(RunFolder(state_dir, record["id"]).frozen_code.read_text())["files"]["version.sh"][0]
        for run in (run for run in runs_of(record) if run["exit_source"] == "job" and run["exit_code"] in (0, 3)):
            own, code = wrote(run, "read")
            is_submitted = edits.was_current(
                int(code.partition("=")[2]), typed_at[record["name"]], record["submitted_at"]
            )
            is_frozen = hashlib.sha256(f"{code}\n".encode()).hexdigest() == frozen
            if own != run["id"]:
                yield f"untrue: {run['id']} has read the file of {own}"
            if not (is_submitted and is_frozen) and not (is_edited(run) and not run["sweep"]):
                yield f"untrue: {run['id']} has run {code}, which is not the code that was submitted"
            if not 1 <= lines[run["id"]] <= run["attempts"]:
                yield f"untrue: the project has {lines[run['id']]} lines of {run['id']}"
