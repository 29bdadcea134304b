"""An in-memory container engine that behaves as Docker does on the test bench, faults included."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from launcher.errors import Exit
from launcher.guard import Ending
from launcher.job import DEFAULT_IMAGE
from launcher.runs.record import EngineIdentity
from launcher.runtime import labels
from launcher.runtime.errors import EngineTimeoutError, container_gone, engine_down, engine_error
from launcher.runtime.interface import ContainerExit, EngineInfo, LocalImage
from launcher.runtime.request import EngineTraits
from launcher.values import replace

IMAGE = LocalImage("sha256:image", "sha256:digest", {})
TIMEOUT_S = 30
CARD_MIB = 40_000


@dataclass(frozen=True)
class Program:
    """What a container does."""

    seconds: float = 1.0
    code: int = 0
    output: str = ""
    mib: int = 500
    code_on_sigterm: int | None = 0
    """None if it ignores the signal."""
    busy_percent: int = 0
    cores: float = 0.0


@dataclass
class Execution:
    """One container, and the truth about it."""

    reservation: object
    program: Program
    state: str = "created"
    started_at: float | None = None
    finished_at: float | None = None
    code: int | None = None
    listed_code: int | None = None
    ended_by: str | None = None
    sigterms: int = 0
    has_seen_restart: bool = False
    waiters: list = field(default_factory=list)
    is_paused: bool = False
    is_checkpointed: bool = False
    worked_for: float = 0.0
    works_since: float | None = None
    suspensions: int = 0

    @property
    def run_id(self):
        return self.reservation.id

    @property
    def listed_state(self):
        return "paused" if self.is_paused and self.state == "running" else self.state


class Engine:
    """A `Runtime`. `fault_rate` is the chance that any call fails, before or after it has had its effect."""

    info = EngineInfo(EngineIdentity("unix:///memory", "host", "/data"), "1", cores=tuple(range(8)), ram_mib=64_000)

    def __init__(self, clock, chance, program_for, on_change, record_ending):
        self.fault_rate = 0.0
        self.exit_lag_s = 0.0
        """How long a container has been gone when the engine notices. Until then it takes signals."""
        self.start_errors = []
        self.follow_errors = []
        self.checkpoint_answers = []
        """What the next checkpoint calls say in place of `done`."""
        self.most_promised_mib = 0
        """On any card at any time, to the containers that could use it."""
        self.images = {DEFAULT_IMAGE: IMAGE, IMAGE.id: IMAGE}
        self.executions = []
        self.by_id = {}
        self.ledger_waiters = []
        self.clock, self._chance, self._program_for, self._on_change = clock, chance, program_for, on_change
        self._record_ending = record_ending
        self._down_until = self._frozen_until = -math.inf

    # What the test does to it.

    def running(self):
        return [each for each in self.by_id.values() if each.state == "running"]

    def freeze(self, seconds):
        self._frozen_until = max(self._frozen_until, self.clock.now + seconds)

    def restart(self, downtime=1.0, power_cut=False):
        self._down_until, self._frozen_until = self.clock.now + downtime, -math.inf
        for each in self.running():
            trapped = each.program.code_on_sigterm
            self._end(each, 255 if power_cut else 137 if trapped is None else trapped, "engine")
        for each in self.by_id.values():
            each.has_seen_restart = each.started_at is not None

    def send_stop(self, execution, grace):
        execution.sigterms += grace > 0
        trapped = execution.program.code_on_sigterm if grace and not execution.is_checkpointed else None
        delay, code = (grace, 137) if trapped is None else (0.05, trapped)
        execution.ended_by = "signal"
        self.clock.spawn(partial(self._end, execution, code, "signal"), delay=delay)

    def delete(self, execution):
        self._end(execution, 137, "signal")
        self.by_id.pop(execution.reservation.container, None)
        self.clock.wake(self.ledger_waiters)

    # The interface.

    def traits(self):
        return EngineTraits(False, True, str)

    def reservations(self):
        return [each for each in self.containers() if not each.has_exited]

    def containers(self, user=None):
        return self.call(lambda: [replace(each.reservation, state=each.listed_state) for each in self.by_id.values()])

    def ledger_events(self, cards):
        def events():
            while True:
                self.clock.wait(self.ledger_waiters)
                yield

        return self.call(events)

    def find_image(self, name):
        return self.call(lambda: self.images.get(name))

    def create(self, request, warn=None):
        def create():
            listed = {"Id": f"c{len(self.executions)}", "Names": [f"/{request.name}"], "Labels": request.labels}
            held = labels.read(listed | {"State": "created", "Created": int(self.clock.now)})
            self.executions.append(Execution(held, self._program_for(held.id, held.attempt)))
            self.by_id[held.container] = self.executions[-1]
            self.clock.wake(self.ledger_waiters)
            return held.container

        return self.call(create)

    def container(self, container_id, output_since=0.0):
        return Container(self, container_id)

    def started_at(self, container_id):
        return self.call(lambda: self.find(container_id).started_at)

    def start_process(self, container_id, command, terminal):
        """The only one is `launcher.suspension.program`."""
        execution, is_save = self.call(partial(self.find, container_id)), command[-2] == "save"

        def work():
            self.clock.sleep(self._chance.uniform(0.1, 0.5))
            answer = self.checkpoint_answers.pop(0) if self.checkpoint_answers else "done"
            if answer == "done":
                self.set_state(execution, is_checkpointed=is_save)
            said.append(answer)
            self.clock.wake(waiters)

        def follow(sink):
            while not said:
                self.clock.wait(waiters)
            sink(1, said[0].encode())
            return 0 if execution.state == "running" else 137

        assert not execution.is_paused, "nothing can be run in a paused container"
        said, waiters = [], []
        self.clock.spawn(work)  # It outlives the supervisor.
        return SimpleNamespace(follow=follow)

    def remove(self, container_id):
        self.call(lambda: container_id in self.by_id and self.delete(self.by_id[container_id]))

    def remove_unstarted(self, container_id):
        def remove():
            if container_id in self.by_id and self.by_id[container_id].state == "created":
                del self.by_id[container_id]
            return container_id not in self.by_id

        return self.call(remove)

    # For its containers.

    def call(self, effect):
        self.clock.sleep(self._chance.uniform(0.001, 0.05))
        if self._frozen_until > self.clock.now + TIMEOUT_S:
            self.clock.sleep(TIMEOUT_S)
            raise EngineTimeoutError(Exit.UNAVAILABLE, "engine_down", "no answer")
        if self._frozen_until > self.clock.now:
            self.clock.sleep(self._frozen_until - self.clock.now)
        fault = self._chance.random() / self.fault_rate if self.fault_rate else 1
        if self.clock.now < self._down_until or fault < 0.5:
            raise engine_down("reach it")
        result = effect()
        self.clock.sleep(self._chance.uniform(0.001, 0.02))
        if fault < 1:
            raise engine_down("read its answer")
        return result

    def find(self, container_id):
        if container_id not in self.by_id:
            raise container_gone("find it")
        return self.by_id[container_id]

    def start(self, container_id):
        execution = self.find(container_id)
        if self.start_errors:
            raise engine_error("start the container", self.start_errors.pop(0))
        execution.state, execution.started_at = "running", self.clock.now
        self.set_state(execution)

    def set_state(self, execution, **changes):
        """A program gets on only while it is neither paused nor checkpointed."""
        now = self.clock.now
        execution.worked_for += now - (execution.works_since or now)
        execution.suspensions += changes.get("is_paused", False) and not execution.is_paused
        vars(execution).update(changes, works_since=None)
        if not execution.is_paused and not execution.is_checkpointed:

            def end():
                if execution.works_since == now:
                    self._end(execution, execution.program.code, "program")

            execution.works_since = now
            self.clock.spawn(end, delay=execution.program.seconds - execution.worked_for)
        if changes:
            self.clock.wake(self.ledger_waiters)
            self._on_change()
        promised = Counter()
        for each in (each for each in self.running() if not each.is_checkpointed):
            placement = each.reservation.placement
            promised.update(dict.fromkeys(placement.gpus, placement.share_mib or CARD_MIB))
        self.most_promised_mib = max(self.most_promised_mib, *promised.values(), 0)

    def _end(self, execution, code, by):
        if execution.state == "running":
            execution.state, execution.finished_at, execution.code = "exited", self.clock.now - self.exit_lag_s, code
            execution.ended_by = "engine" if by == "engine" else execution.ended_by or by
            if by == "program" or code not in (137, 255):  # As the guard's entrypoint.sh does.
                was_stopped = execution.ended_by != "program"
                self._record_ending(execution.run_id, Ending(code, was_stopped, execution.finished_at))
                execution.listed_code = code or 143 * was_stopped
            self.clock.wake(execution.waiters)
            self.clock.wake(self.ledger_waiters)
            self._on_change()


class Container:
    """A `Container` of that engine."""

    def __init__(self, engine, container_id):
        self._engine, self._id = engine, container_id

    def start(self, interactive=False):
        self._engine.call(partial(self._engine.start, self._id))

    def follow(self, sink):
        if self._engine.follow_errors:
            raise self._engine.follow_errors.pop()
        execution = self._engine.call(partial(self._engine.find, self._id))
        while execution.state == "running":
            self._engine.clock.wait(execution.waiters)
        self._engine.call(partial(self._engine.find, self._id))
        sink(2, execution.program.output.encode())
        code = execution.listed_code or execution.code
        return ContainerExit(code, execution.started_at, execution.finished_at, False, execution.has_seen_restart)

    def variables(self):
        return self._engine.call(dict)

    def cpu_seconds(self):
        execution = self._engine.call(partial(self._engine.find, self._id))
        return 0.01 + execution.program.cores * (self._engine.clock.now - execution.started_at)

    def ram_mib(self):
        return 100

    def is_paused(self):
        return self._engine.call(self._running).is_paused

    def set_paused(self, paused):
        self._engine.call(lambda: self._engine.set_state(self._running(), is_paused=paused))

    def _running(self):
        if (execution := self._engine.find(self._id)).state != "running":
            raise container_gone("pause it")
        return execution

    def stop(self, grace=None):
        def stop():
            if (execution := self._engine.find(self._id)).state == "running":
                self._engine.send_stop(execution, grace)

        self._engine.call(stop)

    def close(self):
        pass
