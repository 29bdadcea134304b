"""Runs the soak on an engine of its own, as root. The seed fixes the jobs and the dice, but not the races."""

import argparse
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing

from benchmarks.processes import is_supervisor
from benchmarks.soak.audit import Record, file_faults, host_faults, is_edited, record_faults, runs_of, wrote
from benchmarks.soak.edits import Edits
from benchmarks.soak.faults import Faults
from benchmarks.soak.steering import Steering
from benchmarks.soak.workload import USERS, Batch, batches
from benchmarks.stage import LAUNCH, Stage, TrialError
from tests.bench import OwnEngine

ROUNDS = 4
"""Each submits again what was refused or cut short in the one before. The last has no kills."""
IN_FLIGHT = 10
DRIVER_THAT_SUSPENDS = "580.178.04"
_SECONDS_A_JOB = 4


class Soak:
    def __init__(self, box: Stage, jobs: int, seed: int) -> None:
        chance = random.Random(seed)
        self.box = box
        self.batches = batches(chance, jobs)
        self.faults = Faults(box, chance, jobs)
        self.edits = Edits(box)
        self.steering = Steering(box, chance)
        self.typed_at: dict[str, float] = {}
        """When each batch was first submitted."""
        self.records: list[Record] = []
        """Each user's newest first."""
        self._deadline = time.monotonic() + 300 + _SECONDS_A_JOB * jobs

    def run(self) -> None:
        for number in range(1, ROUNDS + 1):
            if not (due := self.unfinished()):
                return
            print(f"round {number}: {len(due)} submissions", file=sys.stderr)
            if number == ROUNDS:
                self.faults.cease()
            for batch, record in due:
                self._carry_on_until(self._has_room)
                self._submit(batch, record)
            self._settle()

    def unfinished(self) -> list[tuple[Batch, Record | None]]:
        """Those with a run that has not reached its own end, each with its latest record."""
        latest = {record["name"]: record for record in reversed(self.records)}
        pairs = ((batch, latest.get(batch.name)) for batch in self.batches)
        return [
            (batch, record)
            for batch, record in pairs
            if not record or not all(wrote(run, "ended") for run in runs_of(record))
        ]

    def _has_room(self) -> bool:
        supervising = Counter(map(is_supervisor, self.box.processes()))
        return max(supervising.values(), default=0) < IN_FLIGHT

    def _submit(self, batch: Batch, record: Record | None) -> None:
        self.typed_at.setdefault(batch.name, time.time())
        words = ["rerun", record["id"], "--failed"] if record else [self.box.job(batch.job, f"{batch.name}.yaml")]
        with (self.box.root / "commands.log").open("a") as log:
            command = [LAUNCH, *words, *["--detach"] * batch.detached]
            self.box.spawn(command, user=batch.user, stdout=subprocess.DEVNULL, stderr=log)

    def _settle(self) -> None:
        """Reading the history starts new supervisors, which may be killed in turn."""
        while True:
            self._carry_on_until(lambda: not self.box.processes())
            histories = [self.box.run([LAUNCH, "history", "--json"], user=user, timeout=600) for user in USERS]
            if failed := [each for each in histories if each.returncode]:
                raise TrialError(f"`launch history` failed: {failed[0]}")
            self.records = [record for each in histories for record in each.json]
            if not self.box.processes() and not any(record["supervisor_pid"] for record in self.records):
                return

    def _carry_on_until(self, done: Callable[[], bool]) -> None:
        while time.monotonic() < self._deadline:
            self.faults.step()
            self.steering.step()
            self.edits.step()
            time.sleep(0.1)
            if done():
                return
        status = self.box.run([LAUNCH, "status"]).stdout
        raise TrialError(f"out of time, with processes {self.box.processes()}:\n{status}")


def audit(soak: Soak) -> list[str]:
    if soak.faults.planned:
        return ["too few jobs started for every planned fault"]
    return [
        *["no job was suspended and restored"] * (not soak.box.referee().restored),
        *host_faults(soak.box, soak.records),
        *(fault for record in soak.records for fault in record_faults(record, soak.faults.outages)),
        *file_faults(soak.records, soak.edits, soak.typed_at),
        *(f"never ran to its end: {batch.name}" for batch, _ in soak.unfinished()),
    ]


def _outcome(run: Record) -> str:
    cause = f", {run['diagnosis']['cause']}" if run["diagnosis"] else ""
    return f"{run['state']} (exit {run['exit_code']}{cause})"


def summary(soak: Soak) -> str:
    runs = [run for record in soak.records for run in runs_of(record)]
    ended = {(run["job"]["file"], run["parameters"].get("number")) for run in runs if wrote(run, "ended")}
    states = Counter(map(_outcome, runs))
    sweeps = sum(batch.runs > 1 for batch in soak.batches)
    lines = [
        f"submitted: {sweeps} sweeps and {len(soak.batches) - sweeps} single jobs, by {len(USERS)} users",
        f"ran to their own end: {len(ended)} of {sum(batch.runs for batch in soak.batches)} jobs",
        f"killed: {soak.faults.killed['commands']} commands and {soak.faults.killed['supervisors']} supervisors",
        ", ".join(f"{name}: {count}" for name, count in soak.faults.done.items()),
        "asked to " + ", ".join(f"{action}: {count}" for action, count in soak.steering.asked.items()),
        f"restored: {len(soak.box.referee().restored)}, stopped to give way: {sum(run['preemptions'] for run in runs)}",
        f"edits of the code: {len(soak.edits.saved_at)}, hashes marked as edited: {sum(map(is_edited, runs))}",
        f"records, with reruns: {len(runs)} (every tenth job exits with 3 on purpose)",
        *(f"  {count:5} {state}" for state, count in states.most_common()),
    ]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    with closing(OwnEngine()) as engine, closing(Stage(engine)) as box:
        box.describe(DRIVER_THAT_SUSPENDS)
        soak = Soak(box, options.jobs, options.seed)
        try:
            soak.run()
            faults = audit(soak)
        except TrialError as fault:
            faults = [str(fault)]
        print(summary(soak))
    print(
        "\n".join(faults)
        or "none overbooked, none leaked, none lost, every record true, each run with its own file and code"
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
