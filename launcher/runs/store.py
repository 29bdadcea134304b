"""The history: the records of one user on one host, in SQLite.

While SQLite cannot be written, a supervisor keeps its job's record in the job's folder instead. Reading prefers
that file, and `import_unsaved` moves it into the history.
"""

import json
import os
import shlex
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from launcher.errors import Exit, LaunchError, TransientError, suppress_and_log
from launcher.job import Job
from launcher.placement.estimates import MAX_OBSERVATIONS, Observation, Timing
from launcher.runs.paths import RunFolder, host_state, make_host_state, write_private
from launcher.runs.record import Record, decode_record, root_of
from launcher.spelling import closest
from launcher.timing import notice_if_slow, notices
from launcher.values import replace

FORMAT = 1
LOCK_TIMEOUT_S = 30.0

_SUBMISSIONS_TO_LEARN_FROM = 10
_JOBS_TO_GUESS_FROM = 200
_ROWS_AT_ONCE = 200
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
_OBSERVATIONS = f"""
    SELECT peak_mib, CASE WHEN json_valid(record)
        THEN json_extract(record, '$.parameters', '$.needed_gpu_memory_mib', '$.gpu_busy_percent', '$.runs') END
    FROM runs WHERE lineage = ?1 AND peak_mib IS NOT NULL AND submitted IN (
        SELECT DISTINCT submitted FROM runs WHERE lineage = ?1 AND peak_mib IS NOT NULL
        ORDER BY submitted DESC LIMIT {_SUBMISSIONS_TO_LEARN_FROM}
    )
    ORDER BY submitted DESC, peak_mib DESC LIMIT {MAX_OBSERVATIONS}
"""
_Figures = tuple[dict[str, str] | None, int | None, int | None, list[Any] | None]
# No index covers the lineage of runs without a peak, so only the latest submissions are searched.
_TIMINGS = f"""
    WITH latest AS (
        SELECT id FROM (SELECT id, lineage FROM runs WHERE sweep IS NULL ORDER BY submitted DESC LIMIT 1000)
        WHERE lineage = ? LIMIT {3 * _SUBMISSIONS_TO_LEARN_FROM}
    )
    SELECT json_extract(record, '$.state', '$.runs', '$.parameters', '$.job.args', '$.started_at', '$.finished_at',
        '$.suspended_seconds')
    FROM runs WHERE (id IN latest OR sweep IN latest) AND NOT active AND json_valid(record) LIMIT {MAX_OBSERVATIONS}
"""
_Time = float | None
_Times = tuple[str | None, list[Any] | None, dict[str, str] | None, tuple[str, ...] | None, _Time, _Time, _Time]
_SAVE = """
    INSERT INTO runs (id, sweep, name, active, submitted, lineage, peak_mib, record)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET active = excluded.active, peak_mib = excluded.peak_mib, record = excluded.record
"""


class History:
    """The store of records. Each call opens its own connection, so threads may share one."""

    def __init__(self, state_dir: str, lock_timeout: float = LOCK_TIMEOUT_S) -> None:
        self.file = host_state(state_dir) / "history.sqlite"
        self._state_dir = state_dir
        self._lock_timeout = lock_timeout

    def save(self, records: Iterable[Record]) -> None:
        """Save all of these records or none. A sweep's runs are records of their own, and must be given too."""
        with self._open() as database, database:
            database.executemany(_SAVE, map(_row, records))

    def get(self, run_id: str, with_runs: bool = True) -> Record:
        """Return the record with exactly this id."""
        if (record := self._unsaved(run_id)) is None:
            if not (rows := self._rows("id = ?", [run_id])):
                raise _unknown(run_id)
            record = _decode(rows[0])
        if not record.is_sweep or not with_runs:
            return replace(record, runs=()) if record.runs else record
        return replace(record, runs=tuple(self.runs_of(record)))

    def find(self, text: str) -> Record:
        """Find a record, without its runs, by id, by the start of one, or by name.

        A name means the job of that name that is active, or else the latest.
        """
        text = text.encode(errors="replace").decode()
        if text.replace("-", "").isalnum() and (self._unsaved(text) or self._rows("id = ?", [text])):
            return self.get(text, with_runs=False)
        named = self._rows("name = ? AND active", [text])
        named = named or self._rows("name = ? ORDER BY submitted DESC, sweep LIMIT 1", [text])
        found = [row for row in named if not row["sweep"]] or named
        found = found or self._rows("sweep IS NULL AND substr(id, 1, length(?1)) = ?1 AND ?1 != '' LIMIT 10", [text])
        if len(found) > 1:
            ids = ", ".join(row["id"] for row in found[:10])
            raise LaunchError(Exit.USAGE, "ambiguous", f"{text!r} could be {ids}", "Give one of these ids.")
        if not found:
            raise _unknown(text, self._name_meant_by(text))
        return self.get(found[0]["id"], with_runs=False)

    def newest_first(self, limit: int | None = None, since: float = 0.0) -> Iterator[Record]:
        """Yield jobs and sweeps without their runs, a few at a time, so that neither memory nor a lock is held."""
        yield from self._in_batches(
            "sweep IS NULL AND submitted >= ? ORDER BY submitted DESC LIMIT ?", [since, limit or -1]
        )

    def with_name(self, name: str) -> Iterator[Record]:
        """Yield the jobs and sweeps of that name, without their runs."""
        yield from self._in_batches("sweep IS NULL AND name = ?", [name])

    def with_reruns(self, first_ids: Collection[str]) -> list[Record]:
        """Return these jobs and sweeps and all their reruns, without their runs, oldest first."""
        among = "IN (SELECT value FROM json_each(?1))"
        rerun_of = "CASE WHEN json_valid(record) THEN json_extract(record, '$.rerun_of') END"
        condition = f"sweep IS NULL AND (id {among} OR {rerun_of} {among}) ORDER BY submitted"
        return list(self._in_batches(condition, [json.dumps(list(first_ids))]))

    def runs_of(self, sweep: Record) -> Iterator[Record]:
        """Yield a sweep's runs in order, a few at a time."""
        unsaved = self._unsaved(sweep.id)
        yield from unsaved.runs or () if unsaved else self._in_batches("sweep = ? ORDER BY rowid", [sweep.id])

    def unfinished(self) -> list[Record]:
        """Return the jobs and sweeps that are active or have left something to clean up, oldest first."""
        return list(self._in_batches("active AND sweep IS NULL ORDER BY submitted", []))

    def count_records(self, root_id: str) -> int:
        """Count the records of a job and its runs, with those that this version cannot read."""
        query = "SELECT (SELECT count(*) FROM runs WHERE id = ?1) + (SELECT count(*) FROM runs WHERE sweep = ?1)"
        return int(self._query(query, [root_id])[0][0])

    def continued_runs(self, search: Record) -> list[Record]:
        """Return the runs of the searches that one continues, without those that `launch clean` has removed."""
        return [run for each in search.continues if self.count_records(each) for run in self.get(each).runs or ()]

    def count_waiting(self, sweep_id: str) -> tuple[int, int]:
        """Count a sweep's runs that wait, and those of them that are held."""
        query = """
            SELECT count(*), count(nullif(json_extract(record, '$.phase') = 'held', 0)) FROM runs
            WHERE sweep = ? AND active
                AND CASE WHEN json_valid(record) THEN json_extract(record, '$.state') END = 'queued'
        """
        waiting, held = self._query(query, [sweep_id])[0]
        return waiting, held

    def observations(self, job: Job) -> list[Observation]:
        """Return what the latest successful runs of the same file, name and image were seen to need."""
        found = []
        for peak_mib, figures in self._query(_OBSERVATIONS, [_lineage(job)]):
            with suppress_and_log("learn from an earlier run", msgspec.MsgspecError):
                parameters, needed_mib, busy, runs = msgspec.json.decode(figures or "", type=_Figures)
                if runs is None:  # A sweep's own record only sums up those of its runs.
                    found.append(Observation(parameters or {}, (job.guard and needed_mib) or peak_mib, busy))
        return found

    def timings(self, job: Job) -> list[Timing]:
        """Return how long the latest successful runs of the same file, name and image have taken."""
        found = []
        for (figures,) in self._query(_TIMINGS, [_lineage(job)]):
            with suppress_and_log("learn from an earlier run", msgspec.MsgspecError):
                state, runs, parameters, args, start, end, suspended = msgspec.json.decode(figures, type=_Times)
                if state == "succeeded" and runs is None and start and end:
                    found.append(Timing(parameters or {}, args or (), end - start - (suspended or 0)))
        return found

    def has_run_under_other_name(self, job: Job) -> bool:
        """Tell whether the job's file has been measured in the same image, but under another name."""
        query = """
            SELECT lineage FROM runs WHERE lineage > ?1 AND lineage < ?1 || x'7f' AND peak_mib IS NOT NULL LIMIT 100
        """
        lineages = self._query(query, [json.dumps([job.file]).removesuffix("]") + ","])
        return any(name != job.name and image == job.image for _, name, image in (json.loads(r[0]) for r in lineages))

    def forget(self, *run_ids: str) -> None:
        """Delete these jobs' records, and those of their runs."""
        for start in range(0, len(run_ids), _ROWS_AT_ONCE):
            with self._open() as database, database:
                batch = ([run_id] for run_id in run_ids[start : start + _ROWS_AT_ONCE])
                database.executemany("DELETE FROM runs WHERE id = ?1 OR sweep = ?1", batch)

    def check(self) -> None:
        """Raise if the file is damaged or cannot be written."""
        with self._open() as database:
            if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(f"database disk image is malformed: {verdict}")
            database.execute(f"PRAGMA user_version = {FORMAT}")

    def save_unsaved(self, whole: Record, problem: LaunchError) -> None:
        """Keep a job's record, with its runs, in the job's folder, because the history has refused it."""
        document = {"problem": f"{problem.message}. {problem.hint}", "record": msgspec.to_builtins(whole)}
        write_private(RunFolder(self._state_dir, whole.id).unsaved, json.dumps(document))

    def import_unsaved(self, root_id: str) -> None:
        """Move a record from the job's folder into the history, if it is there. No supervisor may be writing it."""
        if found := self._read_unsaved(root_id):
            self.save(found[0].self_and_runs)
            RunFolder(self._state_dir, root_id).unsaved.unlink(missing_ok=True)

    def import_all_unsaved(self) -> None:
        """Move the records of finished jobs into the history, also those of which it has no trace."""
        pattern = RunFolder(self._state_dir, "*").unsaved.relative_to(self._state_dir)
        for file in Path(self._state_dir).glob(str(pattern)):
            if (record := self._unsaved(file.parent.name)) and record.supervisor_pid is None:
                self.import_unsaved(record.id)

    def unsaved_warning(self, root_id: str) -> str | None:
        """Say why a job's record is not in the history, if it is not."""
        found = self._read_unsaved(root_id)
        return found and f"this record is kept in the job's folder for now: {found[1]}"

    def _name_meant_by(self, text: str) -> str | None:
        """Return the name of a recent job whose file this is, or which it misspells."""
        recent = self._rows("sweep IS NULL ORDER BY submitted DESC LIMIT ?", [_JOBS_TO_GUESS_FROM], "name, lineage")
        if os.path.isfile(text):
            return next((name for name, lineage in recent if json.loads(lineage)[0] == os.path.abspath(text)), None)
        return closest(text, {name for name, _ in recent})

    def _unsaved(self, run_id: str) -> Record | None:
        found = self._read_unsaved(root_of(run_id))
        return next((each for each in found[0].self_and_runs if each.id == run_id), None) if found else None

    def _read_unsaved(self, root_id: str) -> tuple[Record, str] | None:
        file = RunFolder(self._state_dir, root_id).unsaved
        if os.path.exists(file):
            with suppress_and_log(f"read {file}", OSError, ValueError):
                document = json.loads(file.read_bytes())
                return decode_record(document["record"]), document["problem"]
        return None

    def _rows(self, condition: str, values: Sequence[object], columns: str = "*") -> list[Any]:
        return self._query(f"SELECT {columns} FROM runs WHERE {condition}", values)

    def _query(self, query: str, values: Sequence[object]) -> list[Any]:
        with self._open() as database:
            database.row_factory = sqlite3.Row
            return database.execute(query, values).fetchall()

    def _in_batches(self, condition: str, values: Sequence[object]) -> Iterator[Record]:
        """Yield the records that match. Those that cannot be read are skipped, so that they hide no others."""
        numbers = [row[0] for row in self._rows(condition, values, "rowid")]
        for start in range(0, len(numbers), _ROWS_AT_ONCE):
            batch = numbers[start : start + _ROWS_AT_ONCE]
            rows = {row[0]: row for row in self._rows(f"rowid IN ({','.join('?' * len(batch))})", batch, "rowid, *")}
            for row in (rows[number] for number in batch if number in rows):
                try:
                    unsaved = self._unsaved(row["id"]) if row["active"] and not row["sweep"] else None
                    record = unsaved or _decode(row)
                except LaunchError as error:
                    notices.warning("skipping a job: %s", error)
                else:
                    yield replace(record, runs=()) if record.runs else record

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            make_host_state(self._state_dir)
            with (
                notice_if_slow(f"the history, {self.file}, which another process may have locked"),
                closing(sqlite3.connect(self.file, timeout=self._lock_timeout)) as database,
            ):
                found = database.execute("PRAGMA user_version").fetchone()[0]
                if found > FORMAT:
                    message = f"{self.file} has format {found}, and this version reads up to {FORMAT}"
                    raise LaunchError(Exit.UNAVAILABLE, "history", message, "Upgrade pyg-launch.")
                if found < FORMAT:
                    database.executescript(_SCHEMA)
                yield database
        except (OSError, sqlite3.Error) as error:
            hint = _remedy(str(error).lower(), shlex.quote(str(self.file)))
            raise TransientError(Exit.UNAVAILABLE, "history", f"cannot use {self.file}: {error}", hint) from None


def unreadable(run_id: str, why: str) -> LaunchError:
    """Build the error for a record that this version does not understand."""
    message = f"the record of {run_id} cannot be read: {why}"
    return LaunchError(Exit.UNAVAILABLE, "history", message, "A later version may have written it. Upgrade pyg-launch.")


def _remedy(said: str, file: str) -> str:
    """Choose the hint by SQLite's words, since Python has its error codes only from 3.11 on."""
    if "malformed" in said or "not a database" in said or "no such table" in said:
        return (
            f"The file is damaged, and is left as it is. `mv {file} {file}.damaged` starts a new history, "
            "to which active jobs add themselves, and `launch recover` adds those that ended meanwhile."
        )
    if "locked" in said:
        return f"Another process keeps it locked; `fuser -v {file}` shows which."
    if any(word in said for word in ("readonly", "read-only", "permission denied", "not permitted")):
        return "Make the file and its folder writable for you, or point LAUNCH_STATE_DIR elsewhere."
    if "unable to open" in said:
        return "Check that you may read and write the file and its folder, and that the disk has room."
    return "Free some disk space, or point LAUNCH_STATE_DIR at a folder that you can write."


def _unknown(text: str, guess: str | None = None) -> LaunchError:
    hint = "`launch history` lists your jobs, and `launch status` everybody's that wait or run."
    if guess:
        hint = f"Did you mean {guess!r}? `launch history` lists your jobs."
    return LaunchError(Exit.USAGE, "unknown_job", f"you have no job {text!r} on this host", hint)


def _decode(row: sqlite3.Row) -> Record:
    try:
        return decode_record(json.loads(row["record"]))
    except ValueError as error:
        raise unreadable(row["id"], str(error)) from error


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
