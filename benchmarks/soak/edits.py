"""Edits each user's code all through the soak, and remembers when."""

import os
import time

from benchmarks.soak.workload import USERS
from benchmarks.stage import Stage

_SECONDS_BETWEEN_EDITS = 3


class Edits:
    def __init__(self, box: Stage) -> None:
        self.projects = [box.dir / f"project-{user}" for user in USERS]
        self.saved_at: list[float] = []
        """By version."""
        for project, user in zip(self.projects, USERS, strict=True):
            project.mkdir()
            os.chown(project, user, -1)
        self.step()

    def step(self) -> None:
        if not self.saved_at or time.time() > self.saved_at[-1] + _SECONDS_BETWEEN_EDITS:
            for project in self.projects:
                (project / ".draft").write_text(f"version={len(self.saved_at)}\n")
                (project / ".draft").replace(project / "version.sh")
            self.saved_at.append(time.time())

    def was_current(self, version: int, since: float, until: float) -> bool:
        """A version's time is noted just after it is saved."""
        begins = self.saved_at[version] - 1
        return begins <= until and (version + 1 == len(self.saved_at) or self.saved_at[version + 1] >= since)
