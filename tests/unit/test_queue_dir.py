import fcntl
import json
import os
import resource
import select
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.placement import Demand, Placement, Reservation
from launcher.runtime import labels
from launcher.scheduling.postings import Activity
from launcher.scheduling.queue_dir import QueueDir
from launcher.scheduling.shared_folder import VOID_AFTER_S, EngineAccess
from launcher.scheduling.tickets import Ticket
from launcher.values import replace

TICKET = Ticket("abc", "train", "ann", 1.0, Demand(("GPU-0",), 1, 100))
FORMAT_1 = {
    "id": "abc",
    "name": "train",
    "user": "ann",
    "since": 1.0,
    "demand": {"pool": ["GPU-0"], "count": 1, "share_mib": 100},
}


@pytest.fixture
def queue_dir(tmp_path):
    return QueueDir(str(tmp_path / "host"), EngineAccess(None))


def locked(path, text):
    path.write_text(text)
    file = path.open()
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def test_a_ticket_counts_while_it_is_locked_and_fresh(queue_dir, tmp_path):
    file = tmp_path / "host/tickets/abc"
    assert queue_dir.post(TICKET)
    assert queue_dir.post(replace(TICKET, runs=2))
    assert queue_dir.tickets() == [replace(TICKET, runs=2)]
    os.utime(file, (0, file.stat().st_mtime - VOID_AFTER_S))
    assert queue_dir.tickets() == []
    queue_dir.heartbeat()
    assert queue_dir.tickets()
    text = file.read_text()
    queue_dir.withdraw("abc")
    file.write_text(text)
    assert queue_dir.tickets() == []


def test_a_ticket_of_a_later_version_is_read(queue_dir, tmp_path):
    with locked(tmp_path / "host/tickets/abc", json.dumps(FORMAT_1 | {"version": 2, "colour": "red"})):
        assert queue_dir.tickets() == [replace(TICKET, version=2)]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{",
        "[" * 50_000,
        json.dumps(FORMAT_1 | {"runs": 10**9}),
        json.dumps(FORMAT_1 | {"demand": {"count": -1}}),
        json.dumps(FORMAT_1 | {"demand": {"share_mib": 10**400}}),
        json.dumps(FORMAT_1 | {"demand": {"ram_mib": 10**400}}),
        json.dumps(FORMAT_1 | {"since": 10**400}),
        json.dumps(FORMAT_1 | {"since": float("nan")}),
        json.dumps(FORMAT_1 | {"earmarked_at": float("inf")}),
        json.dumps(FORMAT_1 | {"priority": -(10**400)}),
        json.dumps(FORMAT_1 | {"id": "another"}),
        "[]",
        "9" * 5000,
    ],
    ids=lambda text: text[-20:],
)
def test_rubbish_is_no_ticket(queue_dir, tmp_path, text):
    with locked(tmp_path / "host/tickets/abc", text):
        assert queue_dir.tickets() == []


def test_a_ticket_is_written_in_format_1(queue_dir, tmp_path):
    queue_dir.post(replace(TICKET, next_in_line_since=2.0))
    demand = FORMAT_1["demand"] | {"order": "pci", "cpus": 0, "ram_mib": 0, "busy_percent": None}
    more = {"demand": demand, "priority": 0, "runs": 1, "earmarked_at": 2.0, "version": 1}
    more |= dict.fromkeys(["front_since", "starts_by", "limit_s", "expected_s", "give_way_s"])
    more |= {"backlog": 0, "waiting_for": ""}
    assert json.loads((tmp_path / "host/tickets/abc").read_text()) == FORMAT_1 | more


def test_a_link_is_not_read_as_a_ticket_and_a_pipe_is_not_waited_for(queue_dir, tmp_path):
    os.mkfifo(tmp_path / "host/tickets/pipe")
    (tmp_path / "host/tickets/abc").symlink_to(tmp_path / "private")
    with locked(tmp_path / "private", json.dumps(FORMAT_1)):
        assert queue_dir.tickets() == []


def test_waking_does_not_write_through_a_link_to_a_pipe(queue_dir, tmp_path):
    os.mkfifo(tmp_path / "private")
    (tmp_path / "host/bells/abc").symlink_to(tmp_path / "private")
    with open(os.open(tmp_path / "private", os.O_RDWR)) as pipe:
        assert not queue_dir.wake("abc")
        assert not select.select([pipe], [], [], 0)[0]


def test_a_request_to_cancel_makes_no_file_through_a_link_and_is_not_blocked_by_one(queue_dir, tmp_path):
    (tmp_path / "host/cancel/abc").symlink_to(tmp_path / "absent")
    assert queue_dir.cancel_requests() == []
    queue_dir.request_cancel("abc")
    assert not (tmp_path / "absent").exists()
    assert [request.run_id for request in queue_dir.cancel_requests()] == ["abc"]


def test_a_hard_link_to_somebodys_file_is_not_their_request(queue_dir, tmp_path):
    (tmp_path / "theirs").touch()
    os.link(tmp_path / "theirs", tmp_path / "host/cancel/abc")
    assert queue_dir.cancel_requests() == []


def test_a_supervisor_is_woken_also_after_its_fifo_was_cleaned_away(queue_dir, tmp_path):
    woken = threading.Semaphore(0)
    for _ in range(2):
        assert queue_dir.listen("abc", woken.release)
        assert queue_dir.heartbeat()
        assert queue_dir.wake("abc")
        assert woken.acquire(timeout=60)
        (tmp_path / "host/bells/abc").unlink()
        assert not queue_dir.heartbeat()


def test_nothing_is_posted_after_leaving(queue_dir, tmp_path):
    queue_dir.post(TICKET)
    queue_dir.leave("abc")
    assert not queue_dir.post(TICKET)
    assert not queue_dir.listen("abc", print)
    assert list((tmp_path / "host").glob("*/*")) == []


def test_an_unusable_folder_is_a_problem_and_no_error(tmp_path):
    (tmp_path / "host").symlink_to(tmp_path)
    queue_dir = QueueDir(str(tmp_path / "host"), EngineAccess(None))
    assert "cannot use" in queue_dir.problem
    with queue_dir.placing():
        assert not queue_dir.post(TICKET)


ENGINE_GROUP, STRANGER, NOBODY = 61_001, 61_002, 65_534


@pytest.fixture
def engine_socket(tmp_path):
    if os.getuid() and not os.environ.get("CI"):
        pytest.skip("making files of other users takes root")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
    os.chown(tmp_path / "s", 0, ENGINE_GROUP)
    os.chmod(tmp_path / "s", 0o660)
    return tmp_path / "s"


def counts(engine_socket, uid, gid, folder_mode=0o1777):
    """Whether a ticket and a request to cancel count, where their files have that owner and group."""
    host = engine_socket.parent / "host"
    queue_dir = QueueDir(str(host), EngineAccess(str(engine_socket)))
    (host / "cancel/abc").touch()
    with locked(host / "tickets/abc", json.dumps(FORMAT_1)):
        for folder in ("tickets", "cancel"):
            os.chown(host / folder / "abc", uid, gid)
            os.chmod(host / folder, folder_mode)
        found = {bool(queue_dir.tickets()), bool(queue_dir.cancel_requests())}
    (answer,) = found
    return answer


@pytest.mark.parametrize(
    ("uid", "gid", "folder_mode", "expected"),
    [
        (0, 0, 0o1777, True),
        (STRANGER, STRANGER, 0o1777, False),
        (NOBODY, NOBODY, 0o1777, False),
        (STRANGER, ENGINE_GROUP, 0o1777, True),
        (STRANGER, ENGINE_GROUP, 0o3777, False),
    ],
    ids=["root", "no account", "an account", "marked with the group", "the group of a setgid folder"],
)
def test_only_files_of_the_engines_users_count(engine_socket, uid, gid, folder_mode, expected):
    assert counts(engine_socket, uid, gid, folder_mode) == expected


def test_in_a_setgid_folder_a_member_by_the_user_database_counts(engine_socket):
    os.chown(engine_socket, 0, NOBODY)
    assert counts(engine_socket, NOBODY, NOBODY, 0o3777)


@pytest.mark.parametrize(
    ("entry", "expected"), [(f"u:{STRANGER}:rw", True), (f"u:{STRANGER}:r", False), ("o::rw", True)]
)
def test_the_sockets_acl_counts(engine_socket, entry, expected):
    subprocess.run(["setfacl", "-m", entry, engine_socket], check=True)
    assert counts(engine_socket, STRANGER, STRANGER) == expected


def listed(given, name="launch-abc"):
    return {"Id": "c", "Names": [f"/{name}"], "State": "running", "Created": 5, "Labels": given}


@pytest.mark.parametrize("percent", [None, 0, 98])
def test_the_label_of_the_expected_load(percent):
    held = Reservation("abc", "abc", "ann", Placement(busy_percent=percent))
    assert labels.read(listed(labels.write(held, "launch-abc"))).placement.busy_percent == percent


def test_an_activity_counts_only_while_it_is_renewed_and_makes_sense(queue_dir, tmp_path):
    for name in ("a-1", "a-2", "ab"):
        queue_dir.activity.post(name, Activity(f"container of {name}", idle_since=5))
    os.utime(tmp_path / "host/activity/a-2", (0, 0))
    os.mkfifo(tmp_path / "host/activity/pipe")
    (tmp_path / "host/activity/odd").write_text('{"container": "c", "idle_since": 1e300}')
    assert sorted(queue_dir.activity.read()) == ["container of a-1", "container of ab"]
    queue_dir.leave("a")
    assert sorted(os.listdir(tmp_path / "host/activity")) == ["ab", "odd", "pipe"]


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
    assert labels.write(held, "launch-abc") == written | {
        f"pyg-launch.{name}": "" for name in ("busy-percent", "timeout-s", "expected-ms", "give-way-s")
    }
    assert labels.read(listed(written)) == held
    later = written | {"pyg-launch.version": "2", "pyg-launch.gpu-memory-mib": "25%"}
    assert labels.read(listed(later)).placement.share_mib is None
    assert labels.read(listed(written, name="from-a-committed-image")) is None


def test_the_folders_are_open_to_all_and_the_umask_is_never_changed(tmp_path, monkeypatch):
    set_umask = os.umask
    monkeypatch.delattr(os, "umask")
    before = set_umask(0o077)
    try:
        QueueDir(str(tmp_path / "above/host"), EngineAccess(None)).activity.post("abc", Activity("c"))
    finally:
        set_umask(before)
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")}
    shared = dict.fromkeys(["host", "watch-2", "tickets", "bells", "cancel", "activity"], 0o1777)
    assert modes == shared | {"above": 0o755, "abc": 0o644}


def test_launchers_that_make_the_folder_at_once_keep_each_others_tickets(tmp_path):
    def post(number):
        queue_dir = QueueDir(str(tmp_path / str(number // 8)), EngineAccess(None))
        return queue_dir.post(replace(TICKET, id=f"job{number}"))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(post, range(200)))
    assert len(list(tmp_path.glob("*/tickets/*"))) == 200


def test_a_ticket_that_the_disk_takes_only_a_part_of_is_not_posted(queue_dir, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        is_posted = queue_dir.post(TICKET)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (is_posted, os.listdir(tmp_path / "host/tickets")) == (False, [])
