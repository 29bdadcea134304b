"""A simulated host: its cards, disk and queue folder, and what users and accidents do to the supervisors on it."""

import itertools
import math
import random
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from launcher.backends.local.admission import Admission
from launcher.backends.local.supervisors import in_queue_order, needs_successor
from launcher.errors import Exit, LaunchError, TransientError
from launcher.guard.folder import CardReport, ProcessReport
from launcher.host import Gpu, GpuProcess, Host
from launcher.job import DEFAULT_IMAGE, Gpus, Job
from launcher.runs.paths import RunFolder
from launcher.runs.record import Record, RecoveryInfo, StopReason, root_of
from launcher.runs.requests import Request
from launcher.runs.submission import with_runs
from launcher.scheduling.allocator import Allocator
from launcher.settings import Settings
from launcher.supervisor import tasks
from launcher.supervisor.job import Supervisor
from launcher.supervisor.recovery import TakeoverState, hold_for
from launcher.supervisor.workspace import FolderState
from launcher.values import replace
from tests.simulation.engine import CARD_MIB, IMAGE, Engine, Program
from tests.simulation.scheduler import Process, Scheduler, SimulatedLoop


class Cards:
    """Stands in for `GpuReader`."""

    def __init__(self, host, count, driver):
        self.hung_until = -math.inf
        self.outsider_mib = 0
        self.data_centre = True
        self._host, self._count, self._driver = host, count, driver

    def read(self, only=None):
        self._host.clock.sleep(min(max(self.hung_until - self._host.clock.now, 0.001), 15))
        if self._host.clock.now < self.hung_until:
            raise TransientError(Exit.UNAVAILABLE, "driver", "The NVIDIA driver gave no answer.")
        return self.now()

    def now(self):
        return Host(self._driver, (12, 2), tuple(map(self._card, range(self._count))))

    def _card(self, index):
        on_it = [each for each in self._host.engine.running() if f"GPU-{index}" in each.reservation.placement.gpus]
        on_it = [each for each in on_it if not each.is_checkpointed]
        processes = tuple(GpuProcess(id(each), each.program.mib, each.reservation.container, "ann") for each in on_it)
        processes += tuple(GpuProcess(0, mib, None, "eve") for mib in [self.outsider_mib] if mib)
        used, busy = sum(process.used_mib for process in processes), sum(each.program.busy_percent for each in on_it)
        card = Gpu(index, f"GPU-{index}", "A100", (8, 0), CARD_MIB, CARD_MIB - used, used, processes)
        return replace(card, busy_percent=min(busy, 100), data_centre=self.data_centre)


class Log:
    """Stands in for `LogWriter`."""

    def __init__(self, clock):
        self.messages = []
        self._clock = clock

    def say_later(self, text, stream=None):
        self.messages.append(text)

    def say(self, text, stream=None):
        self.say_later(text)
        self.flush()

    def write(self, stream, data):
        self.flush()

    def flush(self):
        self._clock.sleep(0)

    restore = close = flush
    has_pending = False

    def losses(self):
        return []


class Disk:
    """Stands in for one job's `Workspace`."""

    def __init__(self, host, job_id):
        self.folder = RunFolder("/state", job_id)
        self._host, self._id = host, job_id
        self.from_files = None
        self.files = SimpleNamespace(
            place=lambda run, plan, *_: (self._pause(), self.guard_folder(run.id).install(), plan)[-1],
            fill=self._pause,
            code_files=tuple,
            end_attempt=lambda run: self._pause(),
            finish=lambda runs: (self._pause(), {})[-1],
            remove_working_files=self._pause,
        )

    def open_log(self, run_id):
        return self._host.logs[run_id]

    def save(self, changed, whole):
        self._pause()
        if self._host.clock.now < self._host.disk_full_until:
            raise OSError(28, "No space left on device")
        self._host.saved |= {record.id: record for record in changed}

    def check(self, logs):
        self._pause()
        self._host.heartbeats[self._id] = self._host.clock.now
        return FolderState()

    def requests(self):
        self._pause()
        return {name: each for name, each in self._host.requests.items() if root_of(each.run_id) == self._id}

    def answer(self, name, error):
        self._pause()
        self._host.answers[name] = error
        self._host.requests.pop(name, None)

    def other_job(self, job_id):
        self._pause()
        return self._host.saved[job_id]

    def metrics_reader(self, run):
        return SimpleNamespace(
            read=lambda is_final=False: (self._pause(), {})[1],
            add_output=lambda *_: None,
            warnings=lambda _: [],
            secrets=(),
            conclude=lambda *_: (self._pause(), {})[1],
        )

    def logged_until(self, run_id):
        return 0.0

    def _pause(self, *_):
        self._host.clock.sleep(self._host.chance.uniform(0, 0.03))

    def observations(self, job):
        self._pause()
        return []

    timings = observations

    def guard_folder(self, run_id):
        return self._host.guards[run_id]

    claim_mount_points = read_output = has_run_under_other_name = _pause


class Guard:
    """Stands in for a run's `GuardFolder`. There are reports only once the test has set `tensors_mib`."""

    path = Path("/guard")

    def __init__(self):
        self.limits, self.renewed_at = [], None
        self.tensors_mib = None
        self.reads = 0
        self.recorded_ending = None

    def publish(self, cards, now):
        self.limits, self.renewed_at = cards, now

    def read_reports(self, now):
        self.reads += 1
        if self.tensors_mib is None:
            return []
        return [ProcessReport(1, 0, now, {limit.uuid: CardReport(*[self.tensors_mib] * 4) for limit in self.limits})]

    def install(self):
        self.recorded_ending = None

    def ending(self):
        return self.recorded_ending

    def packages(self):
        return {}

    def why_no_gpu(self):
        return None


class Postings(dict):
    """Stands in for the class of that name."""

    def post(self, name, posting):
        self[name] = posting
        return True

    def withdraw(self, name):
        self.pop(name, None)

    def read(self):
        return {activity.container: activity for activity in self.values()}


class QueueFolder:
    """Stands in for one supervisor's `QueueDir`. It has no lock, so launchers do collide."""

    problem = None

    def __init__(self, host, process):
        self._host, self._process, self._has_left = host, process, False
        self.activity, self.suspended, self.deadlines = host.activities, host.suspended, host.deadlines
        self.usage = SimpleNamespace(add=lambda amount, *_: host.usage.append(amount))

    @contextmanager
    def placing(self):
        yield

    def post(self, ticket):
        self._host.clock.sleep(0)
        if not self._has_left:
            self._host.tickets[ticket.id] = ticket, self._process
        return not self._has_left

    def withdraw(self, ticket_id):
        self._host.clock.sleep(0)
        self._host.tickets.pop(ticket_id, None)

    def leave(self, job_id):
        self._has_left = True
        self._host.clock.sleep(0)
        for files in (self._host.tickets, self.activity, self.suspended, self.deadlines):
            for name in [name for name in files if root_of(name) == job_id]:
                del files[name]

    def tickets(self):
        return [ticket for ticket, process in self._host.tickets.values() if process.is_alive]

    def listen(self, job_id, on_wake):
        self._host.wakers[job_id] = on_wake
        return True

    def heartbeat(self):
        return True

    def is_watched(self):
        return self._host.is_watched

    def cancel_requests(self):
        return []

    def withdraw_cancel(self, run_id):
        pass

    def set_enabled(self, enabled):
        """It serves as the `Watcher` too: the host wakes every waiter when a container exits."""


class SimulatedHost:
    def __init__(self, seed=0, cards=2, driver="535.129.03", **settings):
        random.seed(seed)
        self.chance = random.Random(seed)
        self.clock = Scheduler()
        self.engine = Engine(self.clock, self.chance, self._program_for, self._wake_waiters, self._record_ending)
        self.cards = Cards(self, cards, driver)
        self.settings = Settings("/host", "/state", "/data", **settings)
        self.environment = {"TOKEN"}
        self.disk_full_until = -math.inf
        self.is_watched = False
        self.saved = {}
        self.logs = defaultdict(partial(Log, self.clock))
        self.guards, self.activities, self.suspended = defaultdict(Guard), Postings(), Postings()
        self.deadlines = Postings()
        self.requests, self.answers, self.usage = {}, {}, []
        self.tickets, self.wakers, self.heartbeats = {}, {}, {}
        self.supervisors = {}
        """By job: the process, its loop, and the supervisor once that exists."""
        self.tied = set()
        self._loops = []
        self._programs = {}
        self._ids = itertools.count(1)
        self._boot = 0

    def submit(self, *programs, runs=0, mib=None, count=1, after=(), wait=None, tied=False, user="ann", **keys):
        """Returns the job's id. Attempts take the programs in turn, and the last one again and again."""
        job_id = f"job{next(self._ids)}"
        sweep = {"n": tuple(map(str, range(runs)))} if runs else {}
        job = Job("/job.yaml", job_id, "/code", ("train",), gpus=Gpus(count, mib), **{"sweep": sweep} | keys)
        admission = Admission(job, self.settings, False, None, self.cards.now(), True, DEFAULT_IMAGE).with_image(IMAGE)
        record = Record(job_id, job_id, job, self.clock.now, user=user, after=tuple(after), image=DEFAULT_IMAGE)
        record = replace(record, driver="535.129.03", boot_id=str(self._boot), engine=Engine.info.identity)
        record = with_runs(record, range(1, runs + 1)) if runs else record
        recovery = RecoveryInfo(self.settings, admission.demand, wait=wait, tied=tied)
        record = replace(record, supervisor_pid=1, recovery=recovery)
        self.tied |= {job_id} if tied else set()
        self._programs[job_id] = programs or [Program()]
        self.saved |= {each.id: each for each in (record, *(record.runs or ()))}
        self.heartbeats[job_id] = self.clock.now
        self._supervise(job_id, lambda: admission)
        self.run(0.001)
        return job_id

    def recover(self, release_held=False):
        """As `launch recover` or `launch status`, with their rule and their order."""
        for record in in_queue_order(self.jobs()):
            if needs_successor(record, record.id in self.supervisors, self.environment, release_held):
                self.kill(record.id)
                settled = []
                self._supervise(record.id, partial(self._find, record.id, release_held), partial(settled.append, True))
                self.run(120, until=lambda: settled or record.id not in self.supervisors)  # noqa: B023

    def cancel(self, run_id, force=False):
        request = Request.to_cancel(run_id, StopReason.CANCELLED, self.clock.now, force)
        self._request(request)
        _, loop, supervisor = self.supervisors.get(run_id, (None, None, None))
        if supervisor:  # A whole job gets the signal too.
            loop.call_soon_threadsafe(supervisor.requests.add, request)

    def change(self, action, run_id, **fields):
        """Leaves a request, and returns the name of its answer. An update takes the job's new fields."""
        keys = tuple("ram" if name == "ram_mib" else name for name in fields)
        return self._request(Request(action, run_id, replace(self.saved[run_id].job, **fields), keys))

    def _request(self, request):
        name = f"request{next(self._ids)}"
        self.requests[name] = request
        _, loop, supervisor = self.supervisors.get(root_of(request.run_id), (None, None, None))
        if supervisor:
            loop.call_soon_threadsafe(supervisor.requests.wake)
        return name

    def steer(self, action, run_id, **fields):
        """As the commands do. Returns the refusal, if there is one."""
        name = self.change(action, run_id, **fields)
        self.run(60, until=lambda: name in self.answers)
        return self.answers[name]

    def kill(self, job_id):
        if job_id in self.supervisors:
            self.supervisors.pop(job_id)[0].is_alive = False

    def reboot(self, power_cut=False):
        for job_id in list(self.supervisors):
            self.kill(job_id)
        self.engine.restart(0, power_cut)
        self._boot += 1

    def run(self, seconds, until=lambda: False):
        self.clock.run(seconds, until)

    def run_to_the_end(self, seconds=3600):
        self.run(seconds, until=lambda: not self.supervisors)
        assert not self.supervisors, [self.record(job_id) for job_id in self.supervisors]

    def jobs(self):
        return [self.record(record.id) for record in self.saved.values() if not record.sweep]

    def record(self, run_id):
        record = self.saved[run_id]
        return (
            replace(record, runs=tuple(r for r in self.saved.values() if r.sweep == run_id))
            if record.is_sweep
            else record
        )

    def executions(self, run_id):
        """The run's containers that did start."""
        return [each for each in self.engine.executions if each.run_id == run_id and each.started_at]

    def close(self):
        self.clock.close()
        for loop in self._loops:
            loop.discard()

    def _find(self, job_id, release_held):
        hold = hold_for(self.saved[job_id], self.clock.now - self.heartbeats[job_id], self.environment, release_held)
        return TakeoverState(self.engine.containers(), hold)

    def _supervise(self, job_id, start_up, on_settled=lambda: None):
        """`start_up` may block or refuse, as a real supervisor's does. It returns the admission, or what it found."""
        process = Process()
        loop, queue = SimulatedLoop(self.clock, process), QueueFolder(self, process)

        def main():
            try:
                origin = start_up()
            except LaunchError:
                return self.kill(job_id)
            allocator = Allocator(self.engine, self.cards, queue, self.settings, self.clock)
            supervisor = Supervisor(self.record(job_id), origin, Disk(self, job_id), allocator, queue, str(self._boot))
            self.supervisors[job_id] = process, loop, supervisor
            tasks.run(loop, supervisor.run(on_settled))
            return self.kill(job_id)

        self._loops.append(loop)
        self.supervisors[job_id] = process, loop, None
        self.clock.spawn(main, process)

    def _record_ending(self, run_id, ending):
        self.guards[run_id].recorded_ending = ending

    def _program_for(self, run_id, attempt):
        programs = self._programs[root_of(run_id)]
        return programs[min(attempt, len(programs)) - 1]

    def _wake_waiters(self):
        for job_id in sorted(set(map(root_of, self.tickets)) & self.wakers.keys()):
            self.wakers[job_id]()

    def wake_all(self):
        """As the watcher wakes the victims. They check for themselves whether they are."""
        for wake in self.wakers.values():
            wake()
