"""The records of one user on one host, in SQLite."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import msgspec

from launcher.errors import Exit, LaunchError
from launcher.job import Job
from launcher.runs.paths import host_state
from launcher.runs.record import Record

FORMAT = 1
_RUNS_TO_LEARN_FROM = 10
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS runs (
        id TEXT PRIMARY KEY, sweep TEXT, name TEXT NOT NULL, active INTEGER NOT NULL, submitted REAL NOT NULL,
        lineage TEXT NOT NULL, peak_mib INTEGER, record TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS by_sweep ON runs (sweep, submitted);
    CREATE INDEX IF NOT EXISTS by_lineage ON runs (lineage, submitted) WHERE peak_mib IS NOT NULL;
    CREATE INDEX IF NOT EXISTS unfinished ON runs (submitted) WHERE active AND sweep IS NULL;
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_SAVE = """
    INSERT INTO runs (id, sweep, name, active, submitted, lineage, peak_mib, record)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET active = excluded.active, peak_mib = excluded.peak_mib, record = excluded.record
"""


class History:
    def __init__(self, state_dir: str) -> None:
        self._file = host_state(state_dir) / "history.sqlite"

    def save(self, records: Iterable[Record]) -> None:
        """All or none. A sweep's runs are records of their own, and are saved only if they are given."""
        with self._open() as database, database:
            database.executemany(_SAVE, map(_row, records))

    def get(self, run_id: str, with_runs: bool = True) -> Record:
        found = self._select("id = ?", [run_id], with_runs)
        if not found:
            raise _unknown(run_id)
        return found[0]

    def find(self, text: str) -> Record:
        """By id, by the start of one, or by name: the job of that name that is active, or else the latest."""
        text = text.encode(errors="replace").decode()
        if exact := self._select("id = ?", [text]):
            return exact[0]
        named = self._select("name = ? AND active", [text]) or self._select(
            "name = ? ORDER BY submitted DESC, sweep LIMIT 1", [text]
        )
        named = [record for record in named if not record.sweep] or named
        prefixed = "sweep IS NULL AND substr(id, 1, length(?1)) = ?1 AND ?1 != '' LIMIT 10"
        found = named or self._select(prefixed, [text])
        if not found:
            raise _unknown(text)
        if len(found) > 1:
            ids = ", ".join(record.id for record in found[:10])
            raise LaunchError(Exit.USAGE, "ambiguous", f"{text!r} could be {ids}", "Give one of these ids.")
        return found[0]

    def latest(self, limit: int | None = None, with_runs: bool = True) -> list[Record]:
        return self._select("sweep IS NULL ORDER BY submitted DESC LIMIT ?", [limit or -1], with_runs)

    def unfinished(self) -> list[Record]:
        return self._select("active AND sweep IS NULL ORDER BY submitted", [], with_runs=False)

    def peak_mib(self, job: Job) -> int | None:
        """The most GPU memory that recent successful runs of the same file, name and image were seen to use."""
        query = """
            SELECT max(peak) FROM (SELECT max(peak_mib) AS peak FROM runs
            WHERE lineage = ? AND peak_mib IS NOT NULL GROUP BY submitted ORDER BY submitted DESC LIMIT ?)
        """
        with self._open() as database:
            peak: int | None = database.execute(query, [_lineage(job), _RUNS_TO_LEARN_FROM]).fetchone()[0]
        return peak

    def forget(self, run_id: str) -> None:
        with self._open() as database, database:
            database.execute("DELETE FROM runs WHERE id = ?1 OR sweep = ?1", [run_id])

    def _select(self, condition: str, values: Sequence[object], with_runs: bool = True) -> list[Record]:
        with self._open() as database:

            def select(where: str, given: Sequence[object]) -> list[Record]:
                rows = database.execute(f"SELECT record FROM runs WHERE {where}", given).fetchall()
                return [msgspec.convert(json.loads(text), Record) for (text,) in rows]

            return [
                replace(record, runs=tuple(select("sweep = ? ORDER BY rowid", [record.id])))
                if with_runs and record.runs is not None
                else record
                for record in select(condition, values)
            ]

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._file, timeout=60)) as database:
                found = database.execute("PRAGMA user_version").fetchone()[0]
                if found > FORMAT:
                    message = f"{self._file} has format {found}, and this version reads up to {FORMAT}"
                    raise LaunchError(Exit.UNAVAILABLE, "history", message, "Upgrade pyg-launch.")
                if found < FORMAT:
                    database.executescript(_SCHEMA)
                yield database
        except (OSError, sqlite3.Error) as error:
            hint = "Free some disk space, or point LAUNCH_STATE_DIR at a folder that you can write."
            raise LaunchError(Exit.UNAVAILABLE, "history", f"cannot use {self._file}: {error}", hint) from None


def _lineage(job: Job) -> str:
    return json.dumps([job.file, job.name, job.image])


def _row(record: Record) -> tuple[object, ...]:
    # A run that used no GPU memory says nothing about what a real one needs.
    peak = record.peak_gpu_memory_mib if record.state == "succeeded" else None
    stored = json.dumps(msgspec.to_builtins(replace(record, runs=()) if record.runs else record))
    name = record.name.encode(errors="replace").decode()
    return (
        record.id,
        record.sweep,
        name,
        record.active or record.supervisor_pid is not None,
        record.submitted_at,
        _lineage(record.job),
        peak or None,
        stored,
    )


def _unknown(text: str) -> LaunchError:
    message = f"you have no job {text!r} on this host"
    return LaunchError(Exit.USAGE, "unknown_job", message, "`launch history` lists yours. Other users have their own.")
