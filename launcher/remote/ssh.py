"""Starts `launch` on a host through the system's `ssh`. All sessions to a host share one login."""

import hashlib
import os
import select
import shlex
import shutil
import stat
import subprocess
import sys
import time
from functools import cache
from typing import IO, Any

from launcher.errors import Exit, LaunchError, logger, usage_error
from launcher.plan.ports import bind

MARK = b"pyg-launch:"
"""A line that ends whatever a login script has printed."""

# One line without `!` or a single quote, so that any login shell hands it to sh as it is.
_START = (
    "sh -c '{mark}"
    'PATH=$PATH:$HOME/.local/bin:/usr/local/bin; program=$(command -v launch || "$SHELL" -l -i -c "command -v launch" '
    '</dev/null 2>/dev/null | grep ^/ | tail -n 1); test -x "$program" || exit 127; exec "$program" {words}\''
)
_OPTIONS = ("ServerAliveInterval=5", "ServerAliveCountMax=3", "ConnectTimeout=15", "RemoteCommand=none")
_KEEP_LOGIN_S = 600
"""Long enough for an edit between two launches."""
_SSH_FAILED = 255
# The ssh to a jump host stays in our process group, and a Ctrl-C that ended it would end the shared login.
_IGNORING_CTRL_C = ("sh", "-c", 'trap "" INT; exec "$@"', "sh")


def start(
    host: str, *words: str, has_terminal: bool = False, may_ask: bool = True, **streams: Any
) -> "subprocess.Popen[bytes]":
    """Start `launch WORDS` on a host. The words must need no quoting. Without a terminal, `MARK` comes first."""
    options = ["-t", "-o", "LogLevel=ERROR"] if has_terminal else ["-T"]
    options += ["-o", "ClearAllForwardings=yes", *(() if may_ask else _without_questions(host))]
    line = _START.format(mark="" if has_terminal else f"echo; echo {MARK.decode()}; ", words=" ".join(words))
    return subprocess.Popen([*_IGNORING_CTRL_C, *_ssh(host), *options, "--", host, line], **streams)


def skip_to_mark(stream: IO[bytes], timeout: float | None = None) -> bool:
    """Read up to the next `MARK` and no further, and tell whether one came. Raises TimeoutError."""
    give_up, seen = None if timeout is None else time.monotonic() + timeout, b""
    while not seen.endswith(b"\n" + MARK + b"\n"):
        if not select.select([stream], [], [], give_up and max(give_up - time.monotonic(), 0))[0]:
            raise TimeoutError
        if not (byte := os.read(stream.fileno(), 1)):
            return False
        seen = seen[-len(MARK) - 1 :] + byte
    return True


def run_attached(host: str, *words: str, with_stdin: bool) -> int:
    """Run `launch WORDS` on a host with our streams, and our terminal if we have one. Return its exit code."""
    has_terminal = with_stdin and os.isatty(0) and os.isatty(1)
    streams = {"stdin": None if with_stdin else subprocess.DEVNULL, "stdout": None if has_terminal else subprocess.PIPE}
    with start(host, *words, has_terminal=has_terminal, may_ask=True, **streams) as process:
        if process.stdout and skip_to_mark(process.stdout):
            while data := os.read(process.stdout.fileno(), 65536):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
    # The command itself may exit as ssh does, but then the login is still there.
    if process.returncode == _SSH_FAILED and _control(host, "check").returncode:
        hint = f"A shell or a job with -i has ended with it. See `launch history --host {host}`."
        raise LaunchError(Exit.UNAVAILABLE, "unreachable", f"the link to {host} has broken", hint)
    return process.returncode


class Tunnels:
    """Brings ports of a host's 127.0.0.1 to ours, for as long as the block lasts."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._ours: dict[int, int] = {}

    def __enter__(self) -> "Tunnels":
        return self

    def __exit__(self, *_: object) -> None:
        for theirs in self._ours:
            self._ask("cancel", theirs)

    def open(self, theirs: int, ours: int | None = None) -> int:
        """Return our port for one of the host's: the one given, else the same number if that is free, else any."""
        if theirs not in self._ours:
            if not (probe := bind(ours) if ours else bind(theirs) or bind(0)):
                raise LaunchError(
                    Exit.USAGE, "port_in_use", f"cannot use port {ours}", "Drop --port to get a free one."
                )
            with probe:
                self._ours[theirs] = probe.getsockname()[1]
        self._ask("forward", theirs)
        return self._ours[theirs]

    def renew(self) -> None:
        """Open all again, since they have ended with the login that was lost."""
        for theirs in self._ours:
            self._ask("forward", theirs)

    def _ask(self, what: str, theirs: int) -> None:
        done = _control(self._host, what, "-L", f"127.0.0.1:{self._ours[theirs]}:127.0.0.1:{theirs}")
        if done.returncode:
            logger.warning("cannot %s port %d of %s: %s", what, theirs, self._host, done.stderr)


def _control(host: str, *request: str) -> "subprocess.CompletedProcess[bytes]":
    """Ask something of the process that holds the shared login."""
    return subprocess.run([*_ssh(host), "-O", *request, "--", host], stdin=subprocess.DEVNULL, capture_output=True)


def _ssh(host: str) -> list[str]:
    """Return the program with its options. What the user's config says of shared logins stays as it is."""
    config, options = _config(host), list(_OPTIONS)
    if not config.get("controlmaster", "").startswith("auto"):
        options.append("ControlMaster=auto")
    if config.get("controlpersist", "no") == "no":
        options.append(f"ControlPersist={_KEEP_LOGIN_S}")
    if "controlpath" not in config:  # With %C, machines of one name behind two jump hosts would share a login.
        options.append(f"ControlPath={_socket_folder()}/{hashlib.sha256(repr(config).encode()).hexdigest()[:32]}")
    return [_program(host), *(word for option in options for word in ("-o", option))]


def _without_questions(host: str) -> list[str]:
    """ssh does not hand BatchMode on to a jump host, so the last jump is spelt out."""
    options = ["-o", "BatchMode=yes"]
    if jumps := _config(host).get("proxyjump"):
        earlier, _, last = jumps.rpartition(",")
        jump = [_program(host), *options, *(["-J", earlier] if earlier else []), "-W", "[%h]:%p", f"ssh://{last}"]
        options += ["-o", f"ProxyCommand={shlex.join(jump)}"]
    return options


@cache
def _config(host: str) -> dict[str, str]:
    if host.startswith("-") or host.split() != [host] or {*host} & {*"'\"`$;"}:
        raise usage_error(f"{host!r} is not the name of a host", "Give what you type after `ssh`, like ann@gpu1.")
    done = subprocess.run([_program(host), "-G", "--", host], stdin=subprocess.DEVNULL, capture_output=True)
    return dict(line.partition(" ")[::2] for line in os.fsdecode(done.stdout).splitlines())


def _program(host: str) -> str:
    if not (program := shutil.which("ssh")):
        raise LaunchError(
            Exit.UNAVAILABLE, "ssh", f"{host} is reached through ssh, which is missing", "Install OpenSSH."
        )
    return program


def _socket_folder() -> str:
    """A socket's path has at most 104 bytes, which a home or a Mac's TMPDIR would use up."""
    os.makedirs(folder := f"/tmp/pyg-launch-ssh-{os.getuid()}", 0o700, exist_ok=True)
    status = os.lstat(folder)
    if status.st_uid != os.getuid() or status.st_mode != stat.S_IFDIR | 0o700:
        hint = "Have it removed, or set ControlMaster auto and a ControlPath in ~/.ssh/config."
        raise LaunchError(Exit.UNAVAILABLE, "ssh", f"{folder} is not a folder that only you can use", hint)
    return folder
