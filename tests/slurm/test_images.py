"""An image as enroot writes it, read with the real squashfs-tools that come with Apptainer."""

import pytest

from launcher.backends.slurm import images
from launcher.backends.slurm.images import ImageFile
from tests.bench import slurm

pytestmark = pytest.mark.xdist_group("slurm")

# enroot: docker::configure in src/docker.sh writes the file, and common::envfmt in src/common.sh drops the quotes.
VARIABLES = "CUDA_VERSION=12.3.0\nQUOTED=\"compute,video\"\nREQUIRE=cuda>=9.0 'a'\n"


def test_the_variables_of_a_squashfs_image_are_read(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", slurm.PATH)
    (tmp_path / "root/etc").mkdir(parents=True)
    (tmp_path / "root/etc/environment").write_text(VARIABLES)
    cluster.run("mksquashfs", tmp_path / "root", tmp_path / "a.sqsh", "-all-root")
    found = images.inspected(ImageFile("a", tmp_path / "a.sqsh", "pyxis")).env
    assert found == {"CUDA_VERSION": "12.3.0", "QUOTED": "compute,video", "REQUIRE": "cuda>=9.0 'a'"}
