"""Names of images that an engine cannot take."""

import pytest


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_an_images_file_is_refused_with_a_hint_to_slurm(box, flags):
    result = box.launch("--image", "/abs/image.sif", *flags, "--", "true")
    assert (result.returncode, "--on slurm" in result.stderr) == (65, True), result.stderr


def test_a_name_that_the_engine_redirects_is_no_internal_error(box):
    box.job("FROM /abs/image.sif", "Dockerfile")
    result = box.launch(box.job("image: {build: .}\ncommand: 'true'"))
    assert (result.returncode in (65, 69), "/abs/image.sif" in result.stderr) == (True, True), result.stderr
