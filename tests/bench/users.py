"""Runs a command as another Unix user."""

import shlex
import stat
import sys
from pathlib import Path

from tests.bench.programs import REPOSITORY

OTHER_USER = 54321
"""A uid without a passwd entry."""


def as_user(uid, groups, command):
    """The command line that runs `command` as `uid`, with umask 077 and no capabilities. It takes root."""
    membership = f"--groups {','.join(map(str, groups))}" if groups else "--clear-groups"
    return with_open_folders(
        f'umask 077\nexec setpriv --reuid {uid} --regid {uid} {membership} --inh-caps=-all "$@"', command
    )


def with_open_folders(last_lines, arguments):
    """The command line that runs these lines of a script where any user can reach the launcher.

    Python or the checkout may lie in a closed folder such as /root. In a mount namespace of the command's
    own, that folder gives way to an open one which holds nothing but them.
    """
    needed = sorted({REPOSITORY, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()})
    closed = {path: folder for path in needed for folder in path.parents if not folder.stat().st_mode & stat.S_IXOTH}
    paths = {number: shlex.quote(str(path)) for number, path in enumerate(closed, start=3)}
    script = [
        "umask 022",
        *(f"exec {number}<{path}" for number, path in paths.items()),
        *(f"mount -t tmpfs -o mode=755 open {shlex.quote(str(folder))}" for folder in set(closed.values())),
        *(
            f"mkdir -p {path}; mount --no-canonicalize --bind /proc/self/fd/{number} {path}; exec {number}<&-"
            for number, path in paths.items()
        ),
        last_lines,
    ]
    return ["unshare", "--mount", "--propagation", "slave", "sh", "-ec", "\n".join(script), "sh", *arguments]
