"""Checks the name of an image before an engine gets it.

The grammar is that of https://github.com/distribution/reference/blob/main/reference.go
"""

import re

from launcher.errors import Exit, LaunchError

_LABEL = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_REGISTRY = rf"(?:{_LABEL}(?:\.{_LABEL})+(?::[0-9]+)?|{_LABEL}:[0-9]+)"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_DIGEST = r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}"
_REFERENCE = re.compile(rf"(?:{_REGISTRY}/)?{_COMPONENT}(?:/{_COMPONENT})*(?::\w[\w.-]{{0,127}})?(?:@(?:{_DIGEST}))?")
_FILE = re.compile(r"/.*|[^:]*\.(?:sif|sqsh|simg)")


def checked_image_name(name: str) -> str:
    """Return the name. Raise LaunchError for a path, which only Slurm runs, and for a name that no engine takes."""
    if _FILE.fullmatch(name):
        message = f"the image {name} is a path, and only Slurm runs an image from a file or a folder"
        hint = "Run it with --on slurm, or give the name of a Docker image."
        raise LaunchError(Exit.JOB_FILE, "job_file", message, hint)
    if not _REFERENCE.fullmatch(name):
        hint = "Write [REGISTRY/]NAME[:TAG][@sha256:DIGEST], with NAME in lower case. `docker images` lists yours."
        raise LaunchError(Exit.JOB_FILE, "job_file", f"{name} is not the name of a Docker image", hint)
    return name
