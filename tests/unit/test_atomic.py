import os

import pytest

from launcher.host.files import atomic_write


def test_the_file_changes_only_when_the_block_has_ended(tmp_path):
    (file := tmp_path / "file").write_bytes(b"old")
    with atomic_write(file, 0o600) as stream:
        stream.write(b"new")
        stream.flush()
        assert file.read_bytes() == b"old"
    assert (file.read_bytes(), file.stat().st_mode & 0o777, os.listdir(tmp_path)) == (b"new", 0o600, ["file"])


def test_an_interrupted_block_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file"):
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []


def test_without_replace_the_first_writer_wins(tmp_path):
    (file := tmp_path / "file").write_bytes(b"first")
    with pytest.raises(FileExistsError), atomic_write(file, replace=False) as stream:
        stream.write(b"second")
    assert (file.read_bytes(), os.listdir(tmp_path)) == (b"first", ["file"])
