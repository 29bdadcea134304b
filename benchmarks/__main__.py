"""Measures the named rows, or all, and prints a Markdown table. `make bench` sets up what it needs."""

import argparse
import os
import sys
import time

from benchmarks import (
    backfill,
    compute,
    failure_line,
    first_use,
    guard,
    handover,
    idle,
    output,
    packing,
    remote,
    reports,
    scaling,
    search,
    startup,
    supervising,
    sweep,
)
from benchmarks.figures import table
from benchmarks.stage import TrialError

ROWS = {
    "launch": startup.whole_launch,
    "project": startup.large_projects,
    "help": startup.without_a_job,
    "packing": packing.measure,
    "sweep": sweep.measure,
    "search": search.measure,
    "compute": compute.measure,
    "backfill": backfill.measure,
    "guard": guard.measure,
    "handover": handover.measure,
    "first-use": first_use.measure,
    "idle": idle.measure,
    "supervising": supervising.measure,
    "scaling": scaling.measure,
    "reports": reports.measure,
    "remote": remote.measure,
    "failure": failure_line.measure,
    "output": output.measure,
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--quick", action="store_true", help="a small scale, only to see that the rows work")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no row {unknown[0]!r}; there are {', '.join(ROWS)}")

    load = os.getloadavg()[0]
    figures, failed = [], False
    for name in options.rows or ROWS:
        began = time.monotonic()
        try:
            figures += ROWS[name](options.quick)
        except (TrialError, TimeoutError) as fault:
            failed = True
            print(f"{name}: FAILED: {fault}", file=sys.stderr)
        print(f"{name}: took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(table(figures))
    print(f"\n{len(os.sched_getaffinity(0))} cores, load {load:.1f} at the start. Medians (least to most).")
    print("Work on the stand-in's cards slows as it did on an H100. The jobs of `packing` do none.")
    if options.quick:
        print("At the scale of --quick, the figures say nothing about the targets.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
