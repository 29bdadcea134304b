"""Fetching from an output folder of this machine, and asking several hosts."""

import os
import threading
from types import SimpleNamespace

import pytest

from launcher.api import fetching, finding
from launcher.errors import LaunchError
from launcher.project.manifest import manifest_of
from launcher.remote import client


@pytest.fixture
def output(tmp_path, monkeypatch):
    """The output folder of any job, which has no log."""
    (folder := tmp_path / "output").mkdir()
    monkeypatch.setattr(fetching, "find", lambda name: SimpleNamespace(id=name, host=None))
    monkeypatch.setattr(
        fetching, "_sources", lambda _: {name: folder / name for name in fetching.storage.files_in(folder)}
    )
    return folder


@pytest.fixture
def target(tmp_path):
    (tmp_path / "target").mkdir()
    return tmp_path / "target"


def write(file, text, at_ms):
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)
    os.utime(file, ns=(at_ms * 10**6,) * 2)


def test_a_change_of_equal_size_within_a_second_is_fetched(output, target):
    write(output / "val", "0.71", 1000)
    fetching.fetch("job", target)
    write(output / "val", "0.84", 1500)
    assert (fetching.fetch("job", target).copied, (target / "val").read_text()) == (["val"], "0.84")
    assert fetching.fetch("job", target).unchanged == ["val"]


@pytest.mark.parametrize(("folder", "sent"), [("new", []), ("own", ["own/model.py"])])
def test_a_folder_that_a_fetch_has_made_does_not_travel_with_the_project(output, target, tmp_path, folder, sent):
    write(output / "model.py", "", 1000)
    (target / "own").mkdir()
    fetching.fetch("job", target / folder)
    assert list(manifest_of(str(target), (), (), (), tmp_path / "known.json")) == sent


def test_files_of_the_user_and_of_other_jobs_stay(output, target):
    for name in ("edited", "other", "mine", "file/inner", "link"):
        write(output / name, "0.71", 1000)
    write(target / "mine", "0.99", 1200)
    write(target / "file", "mine", 1000)
    (target / "link").symlink_to("mine")
    assert sorted(fetching.fetch("job", target).kept) == ["file/inner", "link", "mine"]
    write(target / "edited", "0.99", 1200)
    write(output / "edited", "0.84", 3000)
    assert "edited" in fetching.fetch("job", target).kept
    write(output / "other", "0.84", 3000)
    assert fetching.fetch("second", target).copied == []
    assert [(target / name).read_text() for name in ("edited", "other", "mine")] == ["0.99", "0.71", "0.99"]


def test_a_file_that_the_user_makes_meanwhile_stays(output, target):
    write(output / "best", "theirs", 1000)
    done = fetching.fetch("job", target, lambda *_: (target / "best").write_text("mine"))
    assert (done.kept, (target / "best").read_text()) == (["best"], "mine")


def test_a_running_jobs_file_is_read_again_and_one_that_goes_is_left_out(output, target):
    for name in ("a", "gone", "metrics"):
        write(output / name, "1\n", 1000)

    def go_on(*_):
        (output / "gone").unlink(missing_ok=True)
        write(output / "metrics", "1\n2\n", 2000)

    done = fetching.fetch("job", target, go_on)
    assert (done.copied, done.left_out, (target / "metrics").read_text()) == (["a", "metrics"], ["gone"], "1\n2\n")


def test_a_killed_fetch_goes_on_and_knows_its_files(output, target):
    write(output / "a", "1", 1000)
    (output / "big").write_bytes(content := os.urandom(3 * 2**20))
    if (child := os.fork()) == 0:
        try:
            fetching.fetch("job", target, lambda done, _: done > 2**21 and os._exit(0))
        finally:
            os._exit(1)
    assert (os.waitpid(child, 0)[1], (target / "big").exists()) == (0, False)
    write(output / "a", "2", 2000)
    seen = []
    assert fetching.fetch("job", target, lambda done, _: seen.append(done)).copied == ["a", "big"]
    assert (min(seen) > 2**21, (target / "big").read_bytes() == content) == (True, True)
    assert sorted(os.listdir(target / ".launch-fetch")) == ["journal", "lock"]


@pytest.mark.parametrize("name", ["../out", "a//b", "link/out", ".launch-fetch/journal", "a\0"])
def test_no_name_leaves_the_folder(output, target, monkeypatch, name):
    (target / "link").symlink_to(output)
    monkeypatch.setattr(fetching, "_list", lambda _: {name: (1, 1)})
    with pytest.raises(LaunchError, match="would not lie in the folder"):
        fetching.fetch("job", target)


def test_a_host_that_hangs_after_the_login_is_named(monkeypatch):
    monkeypatch.setattr(client, "ANSWER_WITHIN_S", 1)
    never = threading.Event()
    found = client._side_by_side(["a", "b"], lambda host: host == "b" or never.wait())
    never.set()
    assert (str(found["a"]), found["b"]) == ("a has not answered within 1s", True)


def job(job_id, name, submitted_at):
    return SimpleNamespace(id=job_id, name=name, submitted_at=submitted_at, active=False)


def test_a_name_goes_before_the_start_of_an_id_on_another_host():
    matches = [("a", {"ace": job("00000001", "ace", 1)}), ("b", {"ace": job("ace00002", "gcn", 2)})]
    assert finding._best_host("ace", matches, []) == "a"


def test_a_name_on_several_hosts_means_the_latest_and_the_others_are_named(monkeypatch):
    said = []
    monkeypatch.setattr(finding.notices, "warning", lambda text, *values: said.append(text % values))
    matches = [("a", {"gcn": job("00000001", "gcn", 1)}), ("b", {"gcn": job("00000002", "gcn", 2)})]
    assert finding._best_host("gcn", matches, []) == "b"
    assert said == ["this is 00000002 on b; there is also a job 'gcn' on a"]
