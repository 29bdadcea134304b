"""Ten times the running jobs, waiting jobs and history. Each size has its own engine, as that is the ledger."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

from benchmarks.figures import Figure, interleaved, ratio
from benchmarks.stage import FREE_MIB, LAUNCH, Stage, stage
from launcher.host import Gpu, Host
from launcher.placement import Demand, Placement, Reservation
from launcher.placement.capacity import Occupancy
from launcher.runs.record import new_id
from launcher.scheduling.policy import schedule
from launcher.scheduling.tickets import Ticket
from launcher.settings import Settings
from launcher.values import replace
from tests.bench import A100, OwnEngine, until
from tests.bench.runs import history, recorded

RUNNING, WAITING, PAST, TICKETS = 4, 4, 500, 100
SHARE_MIB = 3000


def measure(quick: bool) -> list[Figure]:
    factor, rounds = (2, 2) if quick else (10, 9)
    with _busy(1) as small, _busy(factor) as large:
        commands = {"`launch status`": ["status"], "one placement (`--dry-run`)": ["job.yaml", "--dry-run"]}
        samples = {
            name: interleaved(rounds, *(partial(box.timed, LAUNCH, *words) for box in (large, small)))
            for name, words in commands.items()
        }
    size = f"{RUNNING * factor} running, {WAITING * factor} waiting and {PAST * factor:,} past jobs"
    figures = [
        ratio(f"{name} with {size}", ours, f"1/{factor} of each", base, at_most=factor)
        for name, (ours, base) in samples.items()
    ]
    ours, base = interleaved(3 * rounds, _scheduling(factor), _scheduling(1))
    name = f"`schedule()` alone with {RUNNING * factor} running and {TICKETS * factor:,} waiting jobs"
    return [*figures, ratio(name, ours, f"1/{factor} of each", base, at_most=factor)]


@contextmanager
def _busy(factor: int) -> Iterator[Stage]:
    with closing(OwnEngine()) as engine, stage(engine) as box:
        job = box.job(f"command: gpu-alloc {SHARE_MIB}\ngpus: {{memory: {SHARE_MIB}MiB}}")
        box.succeed(LAUNCH, job)
        (record,) = recorded(box)
        history(box).save(replace(record, id=new_id()) for _ in range(PAST * factor - 1))

        running = f"""
            command: gpu-alloc {SHARE_MIB} && sleep 3600
            gpus: {{memory: {SHARE_MIB}MiB}}
            sweep: {{seed: {list(range(RUNNING * factor))}}}
        """
        box.detach([box.job(running, "running.yaml")])
        until(lambda: len(box.referee().granted) == 1 + RUNNING * factor, 120)
        box.detach([box.job("command: 'true'\ngpus: 4", "waiting.yaml")] * WAITING * factor, at_once=2)
        box.await_tickets(WAITING * factor)
        yield box


def _scheduling(factor: int) -> Callable[[], float]:
    chance = random.Random(1)
    uuids = tuple(f"GPU-{index}" for index in range(4))
    gpus = tuple(
        Gpu(index, uuid, A100.name, A100.capability, A100.total_mib, FREE_MIB, A100.idle_mib)
        for index, uuid in enumerate(uuids)
    )
    # The cards are equally full at every size, so that the same number of jobs can start.
    held = [
        Reservation(f"r{n}", "job", f"user{n % 5}", Placement((uuids[n % 4],), 20_000 // factor), f"c{n}")
        for n in range(RUNNING * factor)
    ]
    tickets = [
        Ticket(f"t{n}", "job", f"user{n % 5}", n, Demand(uuids, 1, chance.randint(4000, 30_000)))
        for n in range(TICKETS * factor)
    ]
    occupancy = Occupancy(Host("535.129.03", None, gpus), held, 16, 128_000, Settings("", "", ""))

    def once() -> float:
        began = time.perf_counter()
        schedule(tickets, occupancy)
        return time.perf_counter() - began

    return once
