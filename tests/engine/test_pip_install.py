"""What a build of `pip` installs: PyG's extensions, and one more package. tests/unit/test_installer.py has more."""

from contextlib import closing
from uuid import uuid4

import pytest

from tests.bench.cards import A100, RTX3090
from tests.bench.package_index import PackageIndex, extension_source, extension_wheel, torch_wheel, wheel

pytestmark = [pytest.mark.usefixtures("cpu_image"), pytest.mark.xdist_group("pip"), pytest.mark.timeout(900)]
RELEASE, NGC = "2.4.1+cu121", "2.1.0a0+32f93b1"
PAGE = "torch-2.4.0+cu121.html"
WHEEL = extension_wheel("torch_scatter", "2.1.2+pt24cu121")
NO_GLIBC = 'raise OSError("/lib/libm.so.6: version `GLIBC_2.27\' not found")'
COMPILED = "2.1.2 compiled for 8.0;8.6+PTX\n"


@pytest.fixture
def index(box):
    with closing(PackageIndex(box.root)) as index:
        box.env = {name: value for name, value in box.env.items() if not name.startswith("PIP_")} | index.env
        index.add(*(extension_source("torch_scatter", version) for version in ("2.1.1", "2.1.2")))
        yield index
    box.launch("clean", "--images", "--older-than=0", "--yes")


def image(box, torch, *wheels, nvcc=True, constraints=""):
    """Describe an image with a CUDA build of torch, for a host with two kinds of card."""
    box.describe(gpus=[A100, RTX3090])
    box.job(constraints, "base/constraint.txt")
    for name, content in (torch_wheel(torch, "12.1"), *wheels):
        (box.dir / "base" / name).write_bytes(content)
    tools = "/usr/bin/c++ /usr/local/cuda/bin/nvcc" if nvcc else "/usr/bin/c++"
    dockerfile = f"""
        FROM pyg-launch-cpu
        COPY . /base/
        RUN pip install --no-index --no-deps --target /opt/torch /base/torch-* && rm /base/torch-* \\
         && for each in /base/*.whl; do test ! -e $each || pip install --no-index $each; done \\
         && for tool in {tools}; do install -D /bin/true $tool; done
        ENV PYTHONPATH=/opt/torch PIP_CONSTRAINT=/base/constraint.txt
    """
    box.job(dockerfile, "base/Dockerfile")


def launch(box, *lines):
    box.job("\n".join(lines), "requirements.txt")
    command = "python -c 'import torch_scatter; print(torch_scatter.made)'"
    return box.launch(box.job(f"image: {{build: base}}\npip: requirements.txt\ncommand: {command}"), timeout=600)


def test_an_extension_that_a_package_needs_is_the_wheel_for_the_images_torch(box, index):
    image(box, RELEASE, nvcc=False)
    index.pages[PAGE] = [WHEEL]
    index.add(wheel("needs_it", "1", "Requires-Dist: torch-scatter>=2\n"))
    result = launch(box, "needs-it")
    assert result.stdout == "2.1.2+pt24cu121\n", result.stderr


def test_on_ngc_a_copy_without_cuda_is_replaced_by_a_build_for_the_cards(box, index):
    image(box, NGC, extension_wheel("torch_scatter", "2.1.2+cpu", -1), constraints="torch_scatter==2.1.2+cpu")
    index.pages["torch-2.1.0+cu121.html"] = [extension_wheel("torch_scatter", "2.1.2+pt21cu121")]
    result = launch(box, "-f https://data.pyg.org/whl/torch-2.1.0+cu121.html", "torch-scatter")
    assert result.stdout == COMPILED, result.stderr


def test_a_project_gets_the_version_that_it_needs(box, index):
    image(box, NGC)
    box.job(
        "import setuptools\nsetuptools.setup(name='a', packages=[], install_requires=['torch_scatter<2.1.2'])",
        "setup.py",
    )
    result = launch(box, "-e .")
    assert result.stdout == COMPILED.replace("2.1.2", "2.1.1"), result.stderr


def test_without_a_wheel_and_a_compiler_the_build_fails_with_cause_and_cure(box, index):
    image(box, RELEASE, nvcc=False)
    index.pages[PAGE] = [extension_wheel("torch_scatter", "2.1.2+pt24cu121", first=NO_GLIBC)]
    result = launch(box, "torch-scatter")
    assert result.returncode == 69, result.stderr
    assert "GLIBC_2.27' not found" in result.stderr
    assert "choose an image that has nvcc" in result.stderr


def test_an_extension_is_compiled_again_only_for_other_cards(box, index):
    image(box, NGC)
    index.add(wheel("more", "1"))
    assert launch(box, "torch-scatter").stdout == COMPILED
    index.downloads()
    assert (launch(box, "torch-scatter", "more").stdout, index.downloads()) == (COMPILED, {"more-1-py3-none-any.whl"})
    box.describe(gpus=[A100])
    assert launch(box, "torch-scatter", "more").stdout == "2.1.2 compiled for 8.0+PTX\n"


def packages(box, *lines):
    """Return which of the index's packages a job with these lines has."""
    box.job("\n".join(lines), "requirements.txt")
    command = "pip list --format=freeze | grep -E '^(one|two|old|core)='"
    result = box.launch(
        box.job(f"image: pyg-launch-cpu\ngpus: 0\npip: requirements.txt\ncommand: {command}"), timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("project", [[], ["-e ."]], ids=["alone", "with a project"])
def test_one_more_package_is_all_that_is_fetched(box, index, project):
    box.job("import setuptools\nsetuptools.setup(name='a', packages=[])", "setup.py")
    index.add(
        wheel("one", "1", "Requires-Dist: core\n"), wheel("core", "1"), wheel("two", "1", "Requires-Dist: core\n")
    )
    lines = [f"--trusted-host {uuid4().hex}", "one", "tqdm", *project]  # The option keeps the engine's cache out.
    packages(box, *lines)
    index.add(wheel("tqdm", "99"))  # A fresh install would keep the image's.
    index.downloads()
    assert packages(box, "two", *lines) == ["core==1", "one==1", "two==1"]
    assert index.downloads() == {"two-1-py3-none-any.whl"}


def test_one_more_package_gives_what_a_fresh_install_would(box, index):
    index.add(wheel("one", "1", "Requires-Dist: core\n"), wheel("old", "1"))
    index.add(wheel("core", "1"), wheel("core", "2", "Requires-Dist: old\n"))
    lines = [f"--trusted-host {uuid4().hex}", "one"]
    assert packages(box, *lines) == ["core==2", "old==1", "one==1"]
    index.add(wheel("two", "1", "Requires-Dist: core<2\n"))
    assert packages(box, *lines, "two") == ["core==1", "one==1", "two==1"]
