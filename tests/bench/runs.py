"""Jobs that last until a test lets them go, and cheap looks at how they are doing."""

import os
import signal

from launcher.runs.store import History
from tests.bench.waiting import until

# A view need not show a file that the project gets later, so a run that has one looks in the project itself.
_SIGNALS = [
    f"{project}/go{suffix}" for project in ("/workspace/project", "/.pyg-project") for suffix in ("", "-$LAUNCH_JOB_ID")
]
HOLD = f"until {' || '.join(f'[ -e {file} ]' for file in _SIGNALS)}; do sleep 0.1; done"


def detach(box, *args, **options):
    result = box.launch(*args, "--detach", **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def release(box, run_id=None):
    """Ends the HOLD of one job, or of all."""
    (box.dir / (f"go-{run_id}" if run_id else "go")).touch()


def history(box, user=None):
    """The store itself. Unlike a command, it adopts no orphan."""
    return History(str(box.root / f"home-{user or os.getuid()}/state"))


def recorded(box):
    """The jobs and sweeps in the store, with their runs, newest first."""
    store = history(box)
    return [store.get(each.id) for each in store.newest_first()]


def reaches(box, run_id, state, user=None):
    until(lambda: history(box, user).get(run_id).state == state, 90)
    return history(box, user).get(run_id)


def kill_supervisor(box, run_id, user=None):
    pid = history(box, user).get(run_id).supervisor_pid
    os.kill(pid, signal.SIGKILL)
    until(lambda: pid not in box.processes())


def running_container(box, run_id=None):
    def find():
        return [
            each
            for each in box.containers()
            if each["State"] == "running" and run_id in (None, each["Labels"]["pyg-launch.id"])
        ]

    until(find, 90)
    return box.docker.inspect_container(find()[0]["Id"])


def queued(box, run_id):
    until((box.root / "tmp/pyg-launch/tickets" / run_id).exists, 90)
    return run_id


def read_until(stream, text):
    seen = ""
    while text not in seen:
        line = stream.readline()
        assert line, f"{text!r} never came; there was {seen!r}"
        seen += line
    return seen
