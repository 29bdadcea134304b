"""How long a freed card waits for the next PyG job's first use of it, by the referee's clock.

The jobs import the CPU image's real torch and PyG, and take the card's memory where a script would call `.to("cuda")`.
"""

import shutil
from collections.abc import Callable
from functools import partial

from benchmarks.figures import Figure, ratio
from benchmarks.spooler import spool
from benchmarks.stage import LAUNCH, Stage, TrialError, cpu_image, stage
from launcher.job import PROJECT_DIR
from tests.bench import A100, programs

_PROGRAM = """
    import subprocess
    from torch_geometric.nn import GCN

    model = GCN(1433, 16, num_layers=2, out_channels=7)
    subprocess.run(["./gpu-alloc", "30000"], check=True)
"""
_SCRIPT = "python train.py && ./gpu-alloc 0"


def measure(quick: bool) -> list[Figure]:
    rounds, count = (1, 2) if quick else (2, 4)
    ours, theirs = [], []
    with stage() as box:
        box.describe(gpus=[A100])
        image = cpu_image(box)
        box.job(_PROGRAM, "train.py")
        shutil.copy(programs.gpu_alloc(), box.dir)
        options = f"--volume={box.dir}:{PROJECT_DIR}", f"--workdir={PROJECT_DIR}"
        for _ in range(rounds):
            ours += _gaps(box, count, partial(_launch, box, image, count))
            theirs += _gaps(box, count, partial(spool, box, [_SCRIPT] * count, *options, image=image))
    name = "from a freed card to the next PyG job's first use of it"
    return [ratio(name, ours, "task-spooler with `docker run`", theirs, at_most=1)]


def _launch(box: Stage, image: str, count: int) -> None:
    with box.gate():
        ids = box.detach([box.job(f"image: {image}\ncommand: {_SCRIPT}")] * count)
        box.await_tickets(count)
    box.succeed(LAUNCH, "wait", *ids)


def _gaps(box: Stage, count: int, run_jobs: Callable[[], None]) -> list[float]:
    """The first job follows no other, and brings the image into the page cache."""
    before = len(box.referee().granted)
    run_jobs()
    events = box.referee().granted[before:]
    if [event.mib > 0 for event in events] != [True, False] * count:
        raise TrialError(f"{count} jobs should have had the card in turn, but the referee saw {events}")
    return [used.time - freed.time for freed, used in zip(events[1:-1:2], events[2::2], strict=True)]
