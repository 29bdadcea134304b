"""Builds ask for no card.

NVIDIA's runtime gives a container what NVIDIA_VISIBLE_DEVICES names, and leaves it alone for `void`:
internal/config/image/cuda_image.go of https://github.com/NVIDIA/nvidia-container-toolkit
"""

from contextlib import closing

import pytest

from tests.bench.cards import A100
from tests.bench.images import NGC_IMAGE
from tests.bench.toolkit import ToolkitBox

NOTE = "RUN echo $NVIDIA_VISIBLE_DEVICES >> /seen"


@pytest.mark.parametrize(
    ("steps", "seen", "kept"),
    [
        (f"{NOTE}\n{NOTE} \\\n# the end", ["void", "void"], "all"),
        (f"{NOTE}\nENV NVIDIA_VISIBLE_DEVICES=0\n{NOTE}", ["void", "void"], "0"),
        (f"{NOTE}\nFROM first\n{NOTE}\nFROM {NGC_IMAGE}\nCOPY --from=1 /seen /\n{NOTE}", ["void"] * 3, "all"),
    ],
)
def test_no_step_asks_for_a_card_and_the_job_gets_its_own(box, steps, seen, kept):
    box.describe(gpus=[A100])
    box.job(f"FROM {NGC_IMAGE} AS first\n{steps}", "Dockerfile")
    result = box.launch(box.job("image: {build: .}\ncommand: cat /seen; gpu-alloc 9"))
    assert result.stdout.split() == seen, result.stderr
    assert result.returncode == 0, result.stderr
    (image,) = box.launch("show", "job", "--json").json["built_images"]
    assert f"NVIDIA_VISIBLE_DEVICES={kept}" in box.docker.inspect_image(image)["Config"]["Env"]
    box.launch("clean", "--images", "--older-than=0", "--yes")


def test_under_nvidias_default_runtime_a_build_has_no_device_and_the_job_has_its_own(engine):
    with closing(ToolkitBox(default="nvidia")) as box:
        box.describe(gpus=[A100, A100])
        box.job(f"FROM {NGC_IMAGE}\nRUN ls /dev > /seen", "Dockerfile")
        result = box.launch(box.job("image: {build: .}\ncommand: grep -c nvidia /seen || gpu-alloc 9"))
        assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr
