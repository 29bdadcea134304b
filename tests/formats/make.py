"""Has a release write a state folder on the bench, and keeps that beside this file. As root:

    unshare --uts sh -c 'hostname gpu-host &&
        BENCH_DIR=/tmp/engine scripts/with-engine --private .venv/bin/python -m tests.formats.make COMMIT'

The files are kept as they were written, less the debug logs and locks. `answers.json` has what the release itself
said about them. Add a folder for each release, and never make one anew: it stands for what users have on their disks.
"""

import json
import os
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path
from uuid import uuid4

from tests.bench import Box, releases
from tests.bench.programs import REPOSITORY
from tests.bench.runs import HOLD, detach, release, running_container

HOST = "gpu-host"

_SUCCEEDS = r"""
    command: gpu-alloc 3000; printf 'out\377\n'; echo err >&2; sleep 2; echo saved > /workspace/output/model.txt
    gpus: {memory: 4GiB}
"""
_FAILS = """
    command: |
      echo 'OSError: [Errno 98] Address already in use' >&2; exit 3
    retries: 1
"""
_TIMES_OUT = "command: sleep 600\ntimeout: 1s\nstop_grace: 0"
_SWEEP = """
    command: |
      [ ${{ seed }} = 1 ] || [ -e fixed ] || exit 1
      echo seed ${{ seed }}; echo '{"acc": 0.${{ seed }}5}' > /workspace/output/metrics.json
    sweep: {seed: [1, 2]}
"""
_RESERVES = f"command: {HOLD}\ngpus: {{memory: 4GiB}}\ncpus: 1\nram: 256MiB\ntimeout: 1h"


def make(box, commit, target):
    assert os.uname().nodename == HOST
    old = releases.Release(box, commit)
    (box.root / "boot_id").write_text(f"{uuid4()}\n")
    answers = {"root": str(box.root), "uuids": box.uuids}
    for name, text, code in (("succeeds", _SUCCEEDS, 0), ("fails", _FAILS, 3), ("times-out", _TIMES_OUT, 124)):
        assert old.launch(box.job(text, f"{name}.yaml"), text=False).returncode == code
    sweep = old.launch(box.job(_SWEEP, "sweep.yaml"), "--json").json["id"]
    (box.dir / "fixed").touch()
    assert old.launch("rerun", sweep, "--failed").returncode == 0

    running_container(box, held := detach(old, box.job(_RESERVES, "reserves.yaml")))
    answers["containers"] = [
        {key: each[key] for key in ("Id", "Names", "State", "Created", "Labels")} for each in box.containers()
    ]
    answers["running"] = old.launch("status", "--json").json["running"]
    release(box)
    assert old.launch("wait", held).returncode == 0

    if commit != releases.FIRST:
        assert old.launch("drain", "0", "--reason", "a new fan").returncode == 0
        assert old.launch("drain", "1", "--for", "nobody").returncode == 0
        answers["gpus"] = old.launch("status", "--json").json["gpus"]
        answers["results"] = {sweep: old.launch("results", sweep, "--json").json}
        answers["usage"] = old.launch("usage", "--since", "2000-01-01", "--json").json

    jobs = answers["history"] = old.launch("history", "--json").json
    assert [old.launch("show", job["id"], "--json").json for job in jobs] == jobs
    runs = [run["id"] for job in jobs for run in job.get("runs", [job])]
    logs = {run: old.launch("logs", run, encoding="latin-1") for run in runs}
    answers["logs"] = {run: [log.stdout, log.stderr] for run, log in logs.items()}
    answers["at"] = time.time()

    left_out = shutil.ignore_patterns("debug.log", "commands.log", "lock", "*.lock", "supervisor.log")
    shutil.copytree(box.env["LAUNCH_STATE_DIR"], target / "state", ignore=left_out)
    for file in (*box.root.glob("*.drains.json"), *box.root.glob("tmp/pyg-launch/usage-*")):
        shutil.copy(file, target)
    (target / "answers.json").write_text(json.dumps(answers) + "\n")
    for file in filter(Path.is_file, target.rglob("*")):
        assert os.fsencode(REPOSITORY) not in file.read_bytes(), f"{file} names the checkout"


if __name__ == "__main__":
    with closing(Box()) as box:
        make(box, sys.argv[1], Path(__file__).with_name(sys.argv[1]))
