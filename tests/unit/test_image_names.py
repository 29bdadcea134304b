import pytest

from launcher.errors import LaunchError
from launcher.images.names import checked_image_name

DIGEST = "sha256:" + "0a" * 32


@pytest.mark.parametrize(
    "name",
    ["a", "nvcr.io/nvidia/pyg:23.11-py3", "localhost/a", "Host:5000/a__b/c--d:V_1.sif", f"a:1@{DIGEST}", DIGEST],
)
def test_names_of_images_are_taken(name):
    assert checked_image_name(name) == name


@pytest.mark.parametrize("name", ["/abs/image.sif", "/abs/sandbox", "image.sif", "images/pyg.sqsh"])
def test_a_file_is_for_slurm(name):
    with pytest.raises(LaunchError, match="only Slurm"):
        checked_image_name(name)


@pytest.mark.parametrize("name", ["a/../b", "a/./b", "a/", "a:", "a:b:c", "Upper", "a@b", "a+b", "_a", "a@sha256:12"])
def test_what_no_engine_takes_is_refused(name):
    with pytest.raises(LaunchError, match="not the name of a Docker image"):
        checked_image_name(name)
