"""A job's files, from the freezing of its code to the return of its results. Both back ends use this."""

from launcher.runs.files.job_files import CODE_EDITED, JobFiles, where_files_are

__all__ = ["CODE_EDITED", "JobFiles", "where_files_are"]
