"""Scripts for the stand-in torch."""

import textwrap

from tests.bench.programs import REPOSITORY

STAND_IN_TORCH = REPOSITORY / "tests/bench/stand_in_torch"
_PRELUDE = '''
import os, sys, time, torch

def take(mib, device="cuda"):
    return torch.empty(mib << 20, dtype=torch.uint8, device=device)

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)

def step(name):
    """Says that the script has come this far, and waits for the test to make a file of that name."""
    print(name, flush=True)
    until(lambda: os.path.exists(name))

def batches():
    """Batches of changing size, with the figures of GraphSAGE on an H100: tensors of 2,193 MiB, a cache of 7,642."""
    for mib in (1200, 1300, 1400, 1548, 2193):
        take(mib)
'''


def script(text):
    return _PRELUDE + textwrap.dedent(text)
