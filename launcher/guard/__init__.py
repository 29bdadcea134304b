"""The guard, which holds torch to a job's limit of GPU memory and reports what its tensors need.

`container` has the files that run inside the job. `folder` is the supervisor's end of the exchange with them.
"""

from launcher.guard.container.allowance import USUAL_CONTEXT_MIB
from launcher.guard.folder import CardLimit, CardReport, GuardFolder, ProcessReport, with_guard

__all__ = ["USUAL_CONTEXT_MIB", "CardLimit", "CardReport", "GuardFolder", "ProcessReport", "with_guard"]
