"""Why a job or the engine failed and what to do next, from their own words. Never a guess."""

from launcher.diagnosis.attempt import RETRYABLE as RETRYABLE
from launcher.diagnosis.attempt import Progress as Progress
from launcher.diagnosis.attempt import describe_observed as describe_observed
from launcher.diagnosis.attempt import diagnose as diagnose
from launcher.diagnosis.attempt import diagnose_timeout as diagnose_timeout
from launcher.diagnosis.cuda_errors import Oom as Oom
from launcher.diagnosis.cuda_errors import last_oom as last_oom
from launcher.diagnosis.engine import diagnose_engine as diagnose_engine
from launcher.diagnosis.evidence import Diagnosis as Diagnosis
from launcher.diagnosis.evidence import Evidence as Evidence
from launcher.diagnosis.evidence import Failure as Failure
from launcher.diagnosis.final_error import find_failure as find_failure
