"""One task under Apptainer: `python task.py apptainer …`. It imports nothing of ours, to start quickly.

Slurm signals every process of a step, and on SIGTERM the one that serves the image would die under a job that
is still writing its checkpoint. So the batch process sends SIGWINCH, which harms none, and this turns it into
SIGTERM for the job alone.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable

_SLURMS_OWN = ("SLURM", "CUDA_VISIBLE_DEVICES")


def main(command: list[str]) -> int:
    """Run the container, and return its exit code."""
    passed = {f"APPTAINERENV_{name}": value for name, value in os.environ.items() if name.startswith(_SLURMS_OWN)}
    container = subprocess.Popen(command, env=os.environ | passed, start_new_session=True)
    # As under Docker's init: the whole group where a shell stands in the way, else the program alone.
    send = os.killpg if "TINI_KILL_PROCESS_GROUP=1" in command else os.kill

    def stop(*_: object) -> None:
        signal.signal(signal.SIGWINCH, signal.SIG_IGN)
        _send_unless_ended(send, container.pid, signal.SIGTERM)

    signal.signal(signal.SIGWINCH, stop)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    code = container.wait()
    _send_unless_ended(os.killpg, container.pid, signal.SIGKILL)
    return code if code >= 0 else 128 - code


def _send_unless_ended(send: Callable[[int, int], None], pid: int, number: int) -> None:
    try:
        send(pid, number)
    except ProcessLookupError:
        return


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
