"""`python -m launcher.backends.slurm ROLE STATE_DIR ID` runs one of the processes of the Slurm back end."""

import logging
import sys
from functools import partial

from launcher.backends.slurm import batch, nodes
from launcher.backends.slurm.backend import cancel_when_viewer_ends
from launcher.backends.slurm.spool import SpoolDir
from launcher.debug_log import FORMATTER, CallbackHandler, append_line
from launcher.errors import logger
from launcher.runs.paths import RunFolder

_ROLES = {"setup": batch.set_up, "run": batch.run, "look": nodes.report, "tie": cancel_when_viewer_ends}

if __name__ == "__main__":
    role, state_dir, job_id = sys.argv[1:]
    logger.setLevel(logging.DEBUG)
    logger.addHandler(CallbackHandler(partial(append_line, RunFolder(state_dir, job_id).debug_log), 0, FORMATTER))
    sys.exit(_ROLES[role](SpoolDir(state_dir, job_id)))
