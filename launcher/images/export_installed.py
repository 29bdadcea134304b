"""Finds what pip changes in a Python installation, so that another stage of a build can take just that.

It runs as a script under the image's Python, which may be as old as 3.7. `before` lists the installation. `after`
copies what is new or changed to the folder `installed`, and writes what is gone to the file `removed`.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import site
import sys
from pathlib import Path

_LIST = Path("before.json")
_METADATA = re.compile(r"\.(?:dist|egg)-info/(?:METADATA|PKG-INFO|requires\.txt)$")
_LOGIN = re.compile(rb"(?<=://)(?<!ssh://)[^/\s]+@")


def _listing() -> dict[str, list[int]]:
    """Return the paths of the installation, each with numbers that change when it does. The first is its type."""
    found = {}
    for root in {os.path.realpath(each) for each in (sys.prefix, site.getuserbase())}:
        for folder, folders, files in os.walk(root):
            for path in (os.path.join(folder, name) for name in (*folders, *files)):
                status = os.lstat(path)
                found[path] = [status.st_mode >> 12, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return found


def _export(before: dict[str, list[int]], after: dict[str, list[int]]) -> None:
    removed = (path for path in before if path not in after or after[path][0] != before[path][0])
    Path("removed").write_bytes(b"".join(os.fsencode(path) + b"\0" for path in removed))
    changed = [Path(path) for path in after if after[path] != before.get(path)]
    # Folders are copied with their modes and owners, because COPY applies those to the ones that exist.
    for path in sorted({Path("/"), *changed, *(folder for each in changed for folder in each.parents)}):
        copy, status = Path(f"installed{path}"), path.lstat()
        if path.is_dir() and not path.is_symlink():
            copy.mkdir()
        else:
            shutil.copyfile(path, copy, follow_symlinks=False)
            if _METADATA.search(str(path)):  # It repeats the URLs of the project's dependencies.
                copy.write_bytes(_LOGIN.sub(b"", copy.read_bytes()))
        os.lchown(copy, status.st_uid, status.st_gid)
        shutil.copystat(path, copy, follow_symlinks=False)


if __name__ == "__main__":
    if sys.argv[1] == "before":
        _LIST.write_text(json.dumps(_listing()))
    else:
        _export(json.loads(_LIST.read_text()), _listing())
