"""`launch shell` through a pty, and `launch notebook` through its server."""

import json
import re
import sys
import urllib.error
import urllib.request
from contextlib import closing

import pexpect
import pytest
import websocket

from tests.bench import BASH_IMAGE, until
from tests.bench.runs import reaches, read_until, recorded


def shell(box, *args):
    command = [
        "--default-signal",
        sys.executable,
        "-m",
        "launcher",
        "shell",
        "--set",
        f"image={BASH_IMAGE}",
        *args,
    ]
    terminal = pexpect.spawn(
        "env", command, env=box.env, cwd=box.dir, dimensions=(30, 100), encoding="utf-8", timeout=60
    )
    terminal.expect(r"bash-\S+[#$] ")
    return terminal


def test_a_shell_has_a_real_terminal_and_a_reservation(box):
    terminal = shell(box)
    assert box.launch("status", "--json").json["gpus"][0]["idle"] is False
    terminal.sendline("stty size")
    terminal.expect("30 100")
    terminal.sendline('until [ "$(stty size)" = "40 90" ]; do sleep 0.1; done; echo re""sized')
    terminal.setwinsize(40, 90)
    terminal.expect("resized")
    terminal.sendline("""sh -c 'echo as""leep; exec sleep 600'""")
    terminal.expect("asleep")
    terminal.sendintr()
    terminal.expect(r"bash-\S+[#$] ")
    terminal.sendline("exit 5")
    terminal.expect(pexpect.EOF)
    assert (terminal.wait(), box.containers()) == (5, [])
    assert "stty" not in box.launch("logs", "shell").stdout


def test_a_shell_ends_when_idle_and_with_its_terminal(box):
    terminal = shell(box, "--idle", "2s")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 124
    shell(box).close()
    until(lambda: not box.containers())
    assert (box.launch("shell").returncode, box.launch("rerun", "shell").returncode) == (2, 2)


def execute(base, token, code):
    request = urllib.request.Request(f"{base}/api/kernels?token={token}", b"{}")
    with urllib.request.urlopen(request) as response:
        channels = f"{base.replace('http', 'ws')}/api/kernels/{json.load(response)['id']}/channels?token={token}"
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "1", "username": "", "version": "5.3"}
    with closing(websocket.create_connection(channels, timeout=60)) as kernel:
        content = {"code": code, "silent": False}
        kernel.send(
            json.dumps(
                {
                    "header": header,
                    "parent_header": {},
                    "metadata": {},
                    "content": content,
                    "channel": "shell",
                }
            )
        )
        while (message := json.loads(kernel.recv()))["msg_type"] != "stream":
            pass
    return message["content"]["text"]


@pytest.mark.usefixtures("cpu_image")
def test_a_cell_runs_in_a_notebook_that_then_ends_when_idle(box):
    viewer = box.start("notebook", "--set", "image=pyg-launch-cpu", "--idle", "16s")
    said = read_until(viewer.stderr, "ssh -N -L")
    base, port, token = re.search(r"notebook is at (http://127.0.0.1:(\d+))/lab\?token=(\w+)", said).groups()
    assert execute(base, token, "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])") == f"{box.uuids[0]}\n"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        execute(base, "wrong", "1")
    with open("/proc/net/tcp") as sockets:
        listening = [line.split()[1] for line in sockets if line.split()[3] == "0A"]
    assert [address for address in listening if address.endswith(f":{int(port):04X}")] == [f"0100007F:{int(port):04X}"]
    reaches(box, recorded(box)[0].id, "succeeded")
    assert viewer.wait(60) == 0
    stored = [file for file in (box.root / "home-0").rglob("*") if file.is_file()]
    assert not [file for file in stored if token.encode() in file.read_bytes()]
