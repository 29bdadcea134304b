import fcntl
import json
import os
import select
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from launcher.engine import labels
from launcher.placement import Demand, Placement, Reservation
from launcher.scheduling.policy import Ticket
from launcher.scheduling.queue_dir import VOID_AFTER, QueueDir

TICKET = Ticket("abc", "train", "ann", 1.0, Demand(("GPU-0",), 1, 100))
FORMAT_1 = {
    "id": "abc",
    "name": "train",
    "user": "ann",
    "since": 1.0,
    "demand": {"pool": ["GPU-0"], "count": 1, "share_mib": 100},
}


@pytest.fixture
def board(tmp_path):
    return QueueDir(str(tmp_path / "host"))


def locked(path, text):
    path.write_text(text)
    file = path.open()
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def test_a_ticket_counts_while_it_is_locked_and_fresh(board, tmp_path):
    file = tmp_path / "host/tickets/abc"
    assert board.post(TICKET)
    assert board.post(replace(TICKET, runs=2))
    assert board.tickets() == [replace(TICKET, runs=2)]
    os.utime(file, (0, file.stat().st_mtime - VOID_AFTER))
    assert board.tickets() == []
    board.heartbeat()
    assert board.tickets()
    text = file.read_text()
    board.withdraw("abc")
    file.write_text(text)
    assert board.tickets() == []


def test_a_ticket_of_a_later_version_is_read(board, tmp_path):
    with locked(tmp_path / "host/tickets/abc", json.dumps(FORMAT_1 | {"version": 2, "colour": "red"})):
        assert board.tickets() == [replace(TICKET, version=2)]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        "[" * 50_000,
        json.dumps(FORMAT_1 | {"runs": 10**9}),
        json.dumps(FORMAT_1 | {"demand": {"count": -1}}),
    ],
    ids=range(5),
)
def test_rubbish_is_no_ticket(board, tmp_path, text):
    with locked(tmp_path / "host/tickets/abc", text):
        assert board.tickets() == []


def test_links_and_pipes_are_neither_followed_nor_waited_for(board, tmp_path):
    os.mkfifo(tmp_path / "host/tickets/pipe")
    for folder in ("tickets", "bells", "cancel"):
        (tmp_path / "host" / folder / "abc").symlink_to(tmp_path / "private")
    with locked(tmp_path / "private", json.dumps(FORMAT_1)):
        board.ask_to_cancel("abc")
        assert board.tickets() == []
        assert not board.ring("abc")
    assert (tmp_path / "private").read_text() == json.dumps(FORMAT_1)


def test_a_bell_wakes_its_owner(board):
    bell = board.hang_bell("abc")
    assert not select.select([bell], [], [], 0)[0]
    board.ring("abc")
    assert select.select([bell], [], [], 0)[0]


def test_an_unusable_folder_is_a_problem_and_no_error(tmp_path):
    (tmp_path / "host").symlink_to(tmp_path)
    board = QueueDir(str(tmp_path / "host"))
    assert "cannot use" in board.problem
    with board.placing():
        assert not board.post(TICKET)


def listed(given, name="launch-abc"):
    return {"Id": "c", "Names": [f"/{name}"], "State": "running", "Created": 5, "Labels": given}


def test_labels_of_format_1():
    held = Reservation("abc", "a b", "ann", Placement(("GPU-1", "GPU-0"), 100, (0, 1), 64), "c", "running", 5, 99)
    written = {
        "pyg-launch.version": "1",
        "pyg-launch.container": "launch-abc",
        "pyg-launch.id": "abc",
        "pyg-launch.name": "a b",
        "pyg-launch.user": "ann",
        "pyg-launch.gpus": "GPU-1,GPU-0",
        "pyg-launch.gpu-memory-mib": "100",
        "pyg-launch.cores": "0,1",
        "pyg-launch.ram-mib": "64",
        "pyg-launch.deadline": "99",
    }
    assert labels.write(held, "launch-abc") == written
    assert labels.read(listed(written)) == held
    later = written | {"pyg-launch.version": "2", "pyg-launch.gpu-memory-mib": "25%"}
    assert labels.read(listed(later)).placement.share_mib is None
    assert labels.read(listed(written, name="from-a-committed-image")) is None


def test_threads_leave_the_umask_as_it_was(tmp_path):
    before = os.umask(0o027)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert not any(pool.map(lambda number: QueueDir(str(tmp_path / str(number))).problem, range(200)))
    finally:
        after = os.umask(before)
    assert after == 0o027
