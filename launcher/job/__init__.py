"""Job files: their keys, their loader, and the command that they describe."""

from launcher.job.definition import BUILT_IMAGE as BUILT_IMAGE
from launcher.job.definition import CACHE_DIR as CACHE_DIR
from launcher.job.definition import DATA_DIR as DATA_DIR
from launcher.job.definition import DEFAULT_IMAGE as DEFAULT_IMAGE
from launcher.job.definition import GUARD_DIR as GUARD_DIR
from launcher.job.definition import HOME_DIR as HOME_DIR
from launcher.job.definition import INPUT_DIR as INPUT_DIR
from launcher.job.definition import MAX_RUNS as MAX_RUNS
from launcher.job.definition import OUTPUT_DIR as OUTPUT_DIR
from launcher.job.definition import PROJECT_DIR as PROJECT_DIR
from launcher.job.definition import Build as Build
from launcher.job.definition import Command as Command
from launcher.job.definition import Gpus as Gpus
from launcher.job.definition import Job as Job
from launcher.job.definition import Mount as Mount
from launcher.job.definition import Objective as Objective
from launcher.job.definition import Port as Port
from launcher.job.definition import Prepare as Prepare
from launcher.job.definition import Slurm as Slurm
from launcher.job.definition import Ulimit as Ulimit
from launcher.job.definition import sweep_key as sweep_key
