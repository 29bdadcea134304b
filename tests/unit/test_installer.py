"""The installer of `pip` lines, with the real pip in a virtual environment that stands in for an image.

tests/engine/test_pip_install.py runs it in a build.
"""

import io
import subprocess
import sys
import venv
import zipfile
from contextlib import closing
from importlib.metadata import distribution
from pathlib import Path

import pytest

from launcher.images import from_pip
from launcher.images.installer import START_AFRESH
from launcher.images.pip_failures import hint_for
from tests.bench.package_index import PackageIndex, extension_source, extension_wheel, torch_wheel, wheel

RELEASE, NGC = "2.4.1+cu121", "2.1.0a0+32f93b1"
PAGE = "torch-2.4.0+cu121.html"
WHEEL = extension_wheel("torch_scatter", "2.1.2+pt24cu121")
NO_GLIBC = 'raise OSError("/lib/libm.so.6: version `GLIBC_2.27\' not found")'
COMPILED = "2.1.2 compiled for 8.0;8.6+PTX"


class Image:
    """Has pip, setuptools and the compilers, on a host with two kinds of card."""

    def __init__(self, folder, index):
        self.folder, self.python = folder, folder / "bin/python"
        self.packages = folder / "lib/python{}.{}/site-packages".format(*sys.version_info)
        venv.create(folder, symlinks=True)
        for tool in map(distribution, ("pip", "setuptools")):
            for name in {file.parts[0] for file in tool.files} - {"..", "__pycache__"}:
                (self.packages / name).symlink_to(tool.locate_file(name))
        (folder / "bin/nvcc").touch()
        self.env = index.env | {"HOME": str(folder), "CUDA_HOME": str(folder), "CXX": "true", "PATH": "/usr/bin:/bin"}

    def add(self, *wheels):
        for _, content in wheels:
            zipfile.ZipFile(io.BytesIO(content)).extractall(self.packages)

    def build(self, *lines):
        """Install the lines on top of what is there. Return whether that worked, and the output."""
        request = from_pip.recipe_for(lines, "base", Path, capabilities=["8.0", "8.6"]).request_on("base")
        for name, text in request.context.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        command = [self.python, "-m", "launch_installer", "packages"]
        done = subprocess.run(command, cwd=self.folder / "packages", env=self.env, capture_output=True, text=True)
        return done.returncode == 0, done.stdout + done.stderr

    def install(self, *lines):
        has_worked, output = self.build(*lines)
        assert has_worked, output

    def failure(self, *lines):
        has_worked, output = self.build(*lines)
        assert not has_worked, output
        return output

    def made(self, module="torch_scatter"):
        """Return what a module says of how it was made."""
        code = f"import {module}; print({module}.made)"
        return subprocess.check_output([self.python, "-c", code], env=self.env, text=True).strip()


@pytest.fixture
def index(tmp_path):
    with closing(PackageIndex(tmp_path)) as index:
        index.add(*(extension_source("torch_scatter", version) for version in ("2.1.1", "2.1.2")))
        yield index


@pytest.fixture
def image(tmp_path, index):
    return Image(tmp_path / "image", index)


@pytest.mark.parametrize("line", ["torch-scatter", "torch_scatter==2.1.2+pt113cu117"])
def test_an_extension_is_the_wheel_for_the_images_torch(image, index, line):
    image.add(torch_wheel(RELEASE, "12.1"))
    (image.folder / "bin/nvcc").unlink()
    index.pages[PAGE] = [WHEEL]
    image.install(line)
    assert image.made() == "2.1.2+pt24cu121"


def test_a_wheel_that_cannot_be_imported_gives_way_to_a_build(image, index):
    image.add(torch_wheel(RELEASE, "12.1"))
    index.pages[PAGE] = [extension_wheel("torch_scatter", "2.1.2+pt24cu121", first=NO_GLIBC)]
    image.install("torch-scatter")
    assert image.made() == COMPILED


def test_a_copy_that_works_stays(image, index):
    image.add(torch_wheel(NGC, "12.1"), extension_wheel("torch_scatter", "2.0.9"))
    image.install("torch-scatter")
    assert (image.made(), index.downloads()) == ("2.0.9", set())


def test_torch_sparse_brings_the_torch_scatter_that_it_imports(image, index):
    image.add(torch_wheel(RELEASE, "12.1"))
    index.pages[PAGE] = [WHEEL, extension_wheel("torch_sparse", "0.6.18+pt24cu121", first="import torch_scatter")]
    image.install("torch-sparse", "torch-cluster; sys_platform == 'win32'")
    assert image.made("torch_sparse") == "0.6.18+pt24cu121"


def test_a_source_that_is_named_by_its_url_is_built_for_the_cards(image, index):
    image.add(torch_wheel(RELEASE, "12.1"))
    image.install(f"{index.url}/files/torch_scatter-2.1.2.tar.gz")
    assert image.made() == COMPILED


def test_a_wheel_without_cuda_that_a_package_names_fails_the_build(image, index):
    image.add(torch_wheel(RELEASE, "12.1"))
    name, _ = cpu = extension_wheel("torch_scatter", "2.1.2", -1)
    index.add(cpu, wheel("needs_it", "1", f"Requires-Dist: torch-scatter @ {index.url}/files/{name}\n"))
    output = image.failure("needs-it")
    assert "it has no CUDA kernels" in output
    assert "Write just torch-scatter" in hint_for(output)


def test_the_images_constraints_hold_beside_ours(image, index):
    image.add(wheel("numpy", "1.26.4"))
    (image.folder / "constraint.txt").write_text("plot==1")
    image.env["PIP_CONSTRAINT"] = str(image.folder / "constraint.txt")
    index.add(*(wheel("plot", version, code=f"made = {version}") for version in "12"), wheel("numpy", "9"))
    index.add(wheel("vision", "1", code="from plot import made"), wheel("vision", "2", "Requires-Dist: numpy>=9\n"))
    assert "plot==1, which a file of -c or the image's PIP_CONSTRAINT demands" in hint_for(image.failure("plot==2"))
    image.install("plot", "vision")
    assert image.made("vision") == "1"


def test_one_more_package_starts_afresh_once_an_earlier_one_has_a_newer_release(image, index):
    index.add(wheel("one", "1", "Requires-Dist: core\n"), wheel("core", "1"), wheel("two", "1"))
    image.install("one")
    index.add(wheel("core", "2"))
    assert f"{START_AFRESH}: core has a newer release" in image.failure("one", "two")


def test_one_more_package_starts_afresh_once_a_url_gives_another_package(image, index):
    index.add(wheel("one", "1", "Requires-Dist: old\n"), wheel("old", "1"), wheel("two", "1"))
    line = f"one @ {index.url}/files/one-1-py3-none-any.whl"
    image.install(line)
    index.add(wheel("one", "1"))
    assert f"{START_AFRESH}: what a URL gives must change" in image.failure(line, "two")
