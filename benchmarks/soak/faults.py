"""What is done to the launchers. It keeps pace with the jobs, so a slow machine suffers no more than a fast one."""

import math
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

from benchmarks.processes import is_supervisor
from benchmarks.soak.workload import USERS
from benchmarks.stage import LAUNCH, Stage

STARTS_PER_KILL = 8
# Each is longer than the launcher's time limit for it.
DRIVER_HANGS_S, ENGINE_FREEZES_S = 20, 35


class Faults:
    def __init__(self, box: Stage, chance: random.Random, jobs: int) -> None:
        self.killed: Counter[str] = Counter()
        self.done: Counter[str] = Counter()
        self.outages: list[tuple[float, float]] = []
        """The times in which the engine stopped its containers."""
        self._box = box
        self._chance = chance
        self._next_kill = 1.0
        plan = [
            ("engine restarts", self._restart_engine),
            ("reboots", self._reboot),
            ("hung drivers", self._hang_driver),
            ("frozen engines", lambda: self._freeze("dockerd")),
            ("reboots", self._reboot),
            ("frozen engines", lambda: self._freeze("containerd")),
        ]
        self.planned = [(jobs * number // (len(plan) + 1), *fault) for number, fault in enumerate(plan, 1)]
        """Those still to come, each with the number of starts after which it is due."""

    def step(self) -> None:
        starts = len(self._box.referee().starts)
        if starts >= self._next_kill and (pids := sorted(self._box.processes())):
            self._next_kill += self._chance.expovariate(1 / STARTS_PER_KILL)
            # Otherwise every kill would come just after a start.
            time.sleep(self._chance.uniform(0, 0.5))
            victim = self._chance.choice(pids)
            role = "supervisors" if is_supervisor(victim) else "commands"
            with suppress(ProcessLookupError):
                os.kill(victim, signal.SIGKILL)
                self.killed[role] += 1
        if self.planned and starts >= self.planned[0][0]:
            _, name, fault = self.planned.pop(0)
            fault()
            self.done[name] += 1

    def cease(self) -> None:
        self._next_kill = math.inf

    def _restart_engine(self) -> None:
        began = time.time()
        self._box.engine.restart()
        self.outages.append((began, time.time()))

    def _reboot(self) -> None:
        began = time.time()
        self._box.reboot()
        self.outages.append((began, time.time()))
        with (self._box.root / "commands.log").open("a") as log:
            for user in USERS:  # As their crontabs would.
                self._box.spawn([LAUNCH, "recover"], user=user, stdout=log, stderr=log)

    def _hang_driver(self) -> None:
        with self._box.hung_driver():
            time.sleep(DRIVER_HANGS_S)

    def _freeze(self, program: str) -> None:
        with self._box.engine.frozen(program):
            time.sleep(ENGINE_FREEZES_S)
