import socket
import subprocess
import sys
import threading
from uuid import uuid4

import pytest

from launcher import startup_slots as module
from launcher.startup_slots import startup_slot

HOLDER = (
    "import sys; from launcher.startup_slots import startup_slot\nwith startup_slot(sys.argv[1], 1): input('in\\n')"
)


@pytest.fixture
def name():
    return f"pyg-launch-test/{uuid4()}"


def comes_in(name, slots):
    inside = threading.Event()

    def enter():
        with startup_slot(name, slots):
            inside.set()

    threading.Thread(target=enter, daemon=True).start()
    return inside


@pytest.fixture
def holder(name):
    with subprocess.Popen([sys.executable, "-c", HOLDER, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"in\n"
        yield child
        child.kill()


def test_one_too_many_waits_until_a_holder_is_gone(name, holder, monkeypatch):
    monkeypatch.setattr(module, "HOLDER_TIMEOUT_S", 600)
    assert comes_in(name, slots=2).wait(60)
    third = comes_in(name, slots=1)
    assert not third.wait(0.3)
    holder.kill()
    assert third.wait(60)


def test_a_holder_that_never_leaves_is_passed_by(name, holder, monkeypatch):
    monkeypatch.setattr(module, "HOLDER_TIMEOUT_S", 0.1)
    assert comes_in(name, slots=1).wait(60)


def test_a_name_that_another_program_has_taken_is_passed_by(name):
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind(f"\0{name}/0")
        assert comes_in(name, slots=1).wait(60)
