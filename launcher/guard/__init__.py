"""The guard: the launcher's code inside a job's container.

It holds torch to the job's limit of GPU memory, ends a job that cannot use its GPU, has runs take turns at building a
dataset, and reports the files that the job used and how it ended.

`container` has the files that run inside the job. `folder` is the supervisor's end of the exchange with them.
"""

from launcher.guard.container.exchange import USUAL_CONTEXT_MIB
from launcher.guard.folder import CardLimit, CardReport, Ending, GuardFolder, ProcessReport, with_guard

__all__ = ["USUAL_CONTEXT_MIB", "CardLimit", "CardReport", "Ending", "GuardFolder", "ProcessReport", "with_guard"]
