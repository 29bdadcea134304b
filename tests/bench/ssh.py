"""A real sshd on the loopback address, whose accounts stand for hosts, and a laptop that reaches them over links."""

import queue
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from socketserver import ThreadingTCPServer

from tests.bench.box import Box
from tests.bench.programs import REPOSITORY
from tests.bench.users import with_open_folders
from tests.bench.waiting import until

FIRST_UID = 54400


class Link(ThreadingTCPServer):
    """Passes TCP on to sshd. It can be slow, be cut after so many bytes, and stop answering."""

    daemon_threads = True

    def __init__(self, sshd_port, round_trip_s=0.0):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.logins, self.is_silent = self.server_address[1], 0, False
        self.passed, self.cut_at = {"up": 0, "down": 0}, {}
        self._sshd_port, self._delay, self._sockets = sshd_port, round_trip_s / 2, []
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, client, _):
        self.logins += 1
        if self.is_silent:
            while client.recv(65536):
                pass
            return
        with socket.create_connection(("127.0.0.1", self._sshd_port)) as server:
            self._sockets += client, server
            threading.Thread(target=self._pass, args=[client, server, "up"], daemon=True).start()
            self._pass(server, client, "down")

    def _pass(self, source, target, direction):
        under_way = queue.SimpleQueue()
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def deliver():
            with suppress(OSError):
                for due, data in iter(under_way.get, None):
                    time.sleep(max(due - time.monotonic(), 0))
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        (delivering := threading.Thread(target=deliver, daemon=True)).start()
        with suppress(OSError):
            while data := source.recv(65536):
                self.passed[direction] += len(data)
                if self.passed[direction] >= self.cut_at.get(direction, float("inf")):
                    del self.cut_at[direction]
                    self.cut()
                    break
                if not self.is_silent:
                    under_way.put((time.monotonic() + self._delay, data))
        under_way.put(None)
        delivering.join()

    def cut_after(self, direction, count):
        self.cut_at[direction] = self.passed[direction] + count

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.shutdown()
        self.server_close()
        self.cut()


class Host(Box):
    """A box with cards of its own, and an account on it that has `launch` in ~/.local/bin."""

    def __init__(self, engine, name, uid):
        super().__init__(engine)
        self.name, self.uid, self.home = name, uid, self.root / f"home-{uid}"
        self.program, self.link = self.home / ".local/bin/launch", None
        names = ("LAUNCH_", "STAND_IN", "DOCKER_HOST", "LD_LIBRARY_PATH", "PYTHONPATH", "COVERAGE_")
        variables = {key: value for key, value in (self.env | self._home(uid)).items() if key.startswith(names)}
        words = ["env", *(f"{key}={value}" for key, value in variables.items()), sys.executable, "-m", "launcher"]
        self.program.parent.mkdir(parents=True)
        self.program.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        self.program.chmod(0o755)

    @property
    def project(self):
        (found,) = self.home.glob("state/projects/*/project")
        return found

    def own(self, *words):
        """Runs `launch` on the host itself."""
        return self.launch(*words, user=self.uid)


class Laptop(Box):
    """It has no engine and no driver. Its accounts exist only for sshd, in a mount namespace."""

    def __init__(self, engine, names=("a", "b"), round_trip_s=0.0):
        super().__init__(engine)
        self.no_driver()
        self.hosts = {name: Host(engine, name, FIRST_UID + at) for at, name in enumerate(names)}
        self.ssh_dir = folder = self.root / "ssh"
        folder.mkdir()
        for key in ("host", "id"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        port = self._start_sshd()
        options = (
            f"IdentityFile {folder}/id",
            "StrictHostKeyChecking no",
            "UserKnownHostsFile /dev/null",
            "LogLevel ERROR",
        )
        lines = ["Host *", "HostName 127.0.0.1", *options]
        for host in self.hosts.values():
            host.link = Link(port, round_trip_s)
            lines += f"Host {host.name}", f"User {host.name}", f"Port {host.link.port}"
        (folder / "config").write_text("\n".join(lines))
        # ssh looks for its config in the home that /etc/passwd names, whatever HOME says.
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
        (folder / "ssh").chmod(0o755)
        self.env |= {"PATH": f"{folder}:{self.env['PATH']}", "DOCKER_HOST": f"unix://{self.root}/no-engine"}

    def configure_ssh(self, text):
        """These lines take precedence."""
        (config := self.ssh_dir / "config").write_text(f"{text}\n{config.read_text()}")

    def lock_key(self):
        """Gives the key a passphrase, and returns the file that gets a line whenever ssh asks for it."""
        folder = self.ssh_dir
        subprocess.run(["ssh-keygen", "-qp", "-a1", "-N", "words", "-f", folder / "id"], check=True)
        (folder / "ask").write_text(f'#!/bin/sh\necho "$1" >>{folder}/asked; echo words\n')
        (folder / "ask").chmod(0o755)
        self.env |= {"SSH_ASKPASS": f"{folder}/ask", "SSH_ASKPASS_REQUIRE": "force"}
        return folder / "asked"

    def _start_sshd(self):
        folder, group = self.ssh_dir, self.engine.socket.stat().st_gid
        tools = subprocess.check_output([REPOSITORY / "scripts/install-test-tools"], text=True).strip()
        accounts = [f"{each.name}:*:{each.uid}:{group}::{each.home}:/bin/bash" for each in self.hosts.values()]
        system = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("sshd:")]
        (folder / "passwd").write_text("\n".join([*accounts, *system, "sshd:*:54399:54399::/:/bin/false", ""]))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        settings = {"ListenAddress": f"127.0.0.1:{port}", "HostKey": folder / "host", "PidFile": "none"}
        settings |= {"AuthorizedKeysFile": folder / "id.pub", "StrictModes": "no", "PerSourcePenalties": "no"}
        (folder / "sshd_config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        Path("/var/empty").mkdir(exist_ok=True)  # Where sshd confines itself before a login.
        script = f'mount --bind {folder}/passwd /etc/passwd; exec "$@"'
        command = with_open_folders(script, [Path(tools, "sshd"), "-D", "-e", "-f", folder / "sshd_config"])
        with open(folder / "sshd.log", "w") as log:
            sshd = self.spawn(command, stdout=log, stderr=log)
        until(lambda: sshd.poll() is not None or "listening" in (folder / "sshd.log").read_text())
        assert sshd.poll() is None, (folder / "sshd.log").read_text()
        return port

    def close(self):
        for host in self.hosts.values():
            host.link.close()
            host.close()
        super().close()
