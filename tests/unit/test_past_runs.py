"""The files that a shell gets of a past run."""

import os

from launcher.project.view import WITHOUT_OVERLAY, copy_or_link


def test_small_files_are_copied_and_large_ones_are_linked(tmp_path):
    source, target = tmp_path / "run", tmp_path / "shell"
    (source / "deep").mkdir(parents=True)
    (source / "deep/log").write_text("first")
    (source / "large.pt").touch()
    os.truncate(source / "large.pt", WITHOUT_OVERLAY.bytes + 1)
    copy_or_link(source, target, "/mounted")
    assert (target / "deep/log").read_text() == "first"
    assert not (target / "deep/log").samefile(source / "deep/log")
    assert os.readlink(target / "large.pt") == "/mounted/large.pt"
