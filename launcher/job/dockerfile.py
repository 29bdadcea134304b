"""Reads as much of a Dockerfile as is needed to check it, and to know what its image depends on.

The format is https://docs.docker.com/reference/dockerfile/
"""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from launcher import document
from launcher.document import DocumentError
from launcher.errors import suppress_and_log
from launcher.job import dockerignore
from launcher.job.definition import Build
from launcher.job.dockerignore import Ignored
from launcher.job.shell import Quoting, quoting

_KEYWORDS = {
    *("ADD", "ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "HEALTHCHECK", "LABEL", "MAINTAINER"),
    *("ONBUILD", "RUN", "SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR"),
}
_CLASSIC_FLAGS = {"RUN": (), "COPY": ("--from", "--chown"), "ADD": ("--chown",)}
_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_HIDE_GPUS = f"ARG LAUNCH_DEVICES=${{{_DEVICES}}}\nENV {_DEVICES}=void\n"
_SHOW_GPUS = f"ENV {_DEVICES}=${{LAUNCH_DEVICES}}\n"
_BUILD_IT_YOURSELF = "Do without it, or run `docker build --tag NAME` yourself and write `image: NAME`."


class Dockerfile(NamedTuple):
    """What a Dockerfile takes from outside itself."""

    text: str
    images: tuple[str, ...]
    """Those that its stages start from or copy from."""
    base: str | None
    """The one that the last stage starts from."""
    sources: tuple[str, ...]
    """The paths and wildcards that it copies from the context; `.` where that cannot be told."""


def read(build: Build) -> Dockerfile:
    """Read a Dockerfile. Raise DocumentError for what the engine's classic builder would refuse."""
    text = document.read_text(Path(build.dockerfile))
    ignored = ignore_lines(build)
    arguments: dict[str, str] = {}
    stages: dict[str, str | None] = {}
    images, sources, base = list[str | None](), list[str](), None
    for line, keyword, flags, rest in _instructions(text):
        where = f"{build.dockerfile}:{line}"
        _check(where, keyword, flags, rest, has_stage=bool(stages))
        if keyword == "ARG" and not stages:
            for name, _, default in (word.partition("=") for word in rest.split()):
                arguments[name] = build.args.get(name, _substituted(default, arguments))
        elif keyword == "FROM":
            if not (name := _substituted(rest.split()[0], arguments)):
                raise DocumentError(where, "FROM names no image", "Give its ARG a value, as under `image.args`.")
            images.append(base := stages.get(name.lower(), None if name == "scratch" else name))
            stages |= dict.fromkeys([str(len(images) - 1), *rest.lower().split()[2:]], base)
        elif (other := flags.get("--from")) is not None:
            images += [] if other.lower() in stages or other.isdigit() or "$" in other else [other]
        elif keyword in ("COPY", "ADD"):
            local = [word for word in _words(rest)[:-1] if "://" not in word and not word.startswith("git@")]
            sources += _sources(where, local, Path(build.context), ignored)
    if not stages:
        raise DocumentError(build.dockerfile, "has no FROM line")
    return Dockerfile(text, tuple(dict.fromkeys(filter(None, images))), base, tuple(dict.fromkeys(sources)))


def without_gpus(text: str) -> str:
    """Return a Dockerfile whose RUN steps ask for no card, and whose image asks for those that it would have.

    Where NVIDIA's is the default runtime, a step gets the cards that its image's variable names, which is `all` in
    NVIDIA's images. A build has no other way to refuse them.
    """
    lines, is_hidden = text.split("\n"), False
    for number, keyword, _, rest in _instructions(text):
        if keyword == "RUN" and not is_hidden:
            lines[number - 1], is_hidden = _HIDE_GPUS + lines[number - 1], True
        elif is_hidden and (keyword == "FROM" or (keyword == "ENV" and _DEVICES in rest)):
            lines[number - 1], is_hidden = _SHOW_GPUS + lines[number - 1], False
    if is_hidden:  # The last instruction must not go on into ours.
        last = max(index for index, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#"))
        lines[last:] = [lines[last].rstrip().removesuffix(_escape(text)), _SHOW_GPUS]
    return "\n".join(lines)


def ignore_lines(build: Build) -> list[str]:
    """Return the lines of the .dockerignore that holds for a build."""
    return dockerignore.read_lines(Path(f"{build.dockerfile}.dockerignore"), Path(build.context, ".dockerignore"))


def copied(context: Path, sources: Sequence[str], ignored: Sequence[str]) -> Iterator[str]:
    """Yield what these sources name of the context, without what is ignored. The rest is not even listed."""
    if "." in sources:
        return Ignored(ignored).others(context)
    # The second look is for exceptions among `ignored`, which may name any file.
    named = Ignored(sources)
    return filter(named.__contains__, Ignored(["*", *(f"!{each}" for each in sources), *ignored]).others(context))


def _escape(text: str) -> str:
    return "`" if re.match(r"(?i)(?:#[^\n]*\n)*#\s*escape\s*=\s*`", text) else "\\"


def _instructions(text: str) -> Iterator[tuple[int, str, dict[str, str], str]]:
    """Yield each instruction's first line, its keyword, its flags, and the rest."""
    escape = _escape(text)
    numbered = enumerate((line.rstrip() for line in text.split("\n")), 1)
    lines = [(number, line) for number, line in numbered if line and not line.lstrip().startswith("#")]
    joined, first = "", 0
    for number, line in lines:
        first, joined = first if joined else number, joined + line.removesuffix(escape)
        if line.endswith(escape) and number != lines[-1][0]:
            continue
        if found := re.match(r"\s*(\S+)((?:\s+--\S+)*)(.*)", joined):
            yield first, found[1].upper(), dict(re.findall(r"(--[\w-]+)=?(\S*)", found[2])), found[3].strip()
        joined = ""


def _check(where: str, keyword: str, flags: Mapping[str, str], rest: str, has_stage: bool) -> None:
    if keyword not in _KEYWORDS:
        raise DocumentError(where, f"{keyword[:40]!r} is no instruction of a Dockerfile")
    if not has_stage and keyword not in ("ARG", "FROM"):
        raise DocumentError(where, f"{keyword} stands before the first FROM")
    if not rest or (keyword in ("COPY", "ADD") and len(_words(rest)) < 2):
        raise DocumentError(where, f"{keyword} lacks an argument")
    if keyword in _CLASSIC_FLAGS:
        unknown, marks = [flag for flag in flags if flag not in _CLASSIC_FLAGS[keyword]], quoting(rest)
        if unknown or any(marks[each.start()] is Quoting.BARE for each in re.finditer(r"""(?<!<)<<-?["']?\w""", rest)):
            what = f"{keyword} {unknown[0]}" if unknown else "a here-document"
            raise DocumentError(
                where, f"{what} needs BuildKit, and launch uses the classic builder", _BUILD_IT_YOURSELF
            )


def _substituted(word: str, arguments: Mapping[str, str]) -> str:
    """Fill in `$NAME`, `${NAME}`, `${NAME:-DEFAULT}` and `${NAME:+OTHER}`, the innermost first, and drop quotes."""

    def value(match: re.Match[str]) -> str:
        given = arguments.get(match[1] or match[4], "").replace("$", "")
        return (given and match[3]) if match[2] == "+" else given or match[3] or ""

    count = 1
    while count:
        word, count = re.subn(r"\$(?:\{(\w+)(?::([-+])([^{}$]*))?\}|(\w+))", value, word)
    return re.sub("[\"']", "", word)


def _words(rest: str) -> list[str]:
    if rest.startswith("["):
        with suppress_and_log("read a COPY line as JSON", ValueError):
            return list(map(str, json.loads(rest)))
    return rest.split()


def _sources(where: str, words: Sequence[str], context: Path, ignored: Sequence[str]) -> list[str]:
    """Return the parts of the context that one instruction's sources stand for."""
    if any(re.search(r"""[$"'\\]|^!|\[.*-""", word) for word in words):
        return ["."]
    paths = [posixpath.normpath(word.lstrip("/") or ".") for word in words]
    # A link needs what it leads to.
    if any(path == "." or os.path.realpath(context / path) != os.path.normpath(context / path) for path in paths):
        return ["."]
    for path in paths:
        if path.split("/")[0] == "..":
            raise DocumentError(where, f"{path} is outside {context}, the folder of the build")
        # Wildcards may match nothing, as long as the instruction copies something.
        if not any(copied(context, paths if re.search(r"[*?\[]", path) else [path], ignored)):
            why = "is excluded by .dockerignore" if any(copied(context, [path], ())) else "does not exist"
            raise DocumentError(where, f"{context / path} {why}")
    return paths
