"""Builds get no card.

Docker's BuildKit starts runc itself, whatever the default runtime is:
builder/builder-next/executor_linux.go of https://github.com/moby/moby
"""

from contextlib import closing

from tests.bench.cards import A100
from tests.bench.images import NGC_IMAGE
from tests.bench.toolkit import ToolkitBox


def test_under_nvidias_default_runtime_a_build_has_no_device_and_the_job_has_its_own(engine):
    with closing(ToolkitBox(default="nvidia")) as box:
        box.describe(gpus=[A100, A100])
        box.job(f"FROM {NGC_IMAGE}\nRUN echo $NVIDIA_VISIBLE_DEVICES > /asked; ls /dev > /seen", "Dockerfile")
        result = box.launch(box.job("image: {build: .}\ncommand: cat /asked; grep -c nvidia /seen || gpu-alloc 9"))
        assert (result.returncode, result.stdout) == (0, "all\n0\n"), result.stderr
