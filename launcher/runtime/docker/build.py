"""Builds images with the engine's own command: `docker build` with BuildKit, or `podman build`."""

import os
import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from launcher.errors import Exit, LaunchError, logger
from launcher.runtime.docker.endpoint import Endpoint
from launcher.runtime.errors import UNRECOGNISED, engine_error
from launcher.runtime.interface import BuildLine, BuildRequest, EngineInfo

# Our end of its stdin closes however this process ends. The shell then removes the folder $0, and ends the build.
_TIED_TO_STDIN = """
exec 3<&0
{ read _ <&3; rm -rf "$0"; kill -KILL 0; } >/dev/null 2>&1 &
exec "$@" </dev/null
"""
_SECRET_VARIABLE = "LAUNCH_BUILD_SECRET"
_SHORTEST_MASKED = 4
"""Masking a shorter text wherever it stands would garble the output, and give it away."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CHECK_TIMEOUT_S = 30


class Builder:
    """The command that builds on one engine."""

    def __init__(self, engine: EngineInfo, endpoint: Endpoint) -> None:
        self._engine = engine
        # An attestation has the time in it, so the same build would give another image each time.
        self._env = {**os.environ, "DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        self._env.pop("BUILDX_BUILDER", None)
        if endpoint.tls is None or os.environ.get("DOCKER_HOST"):  # Otherwise the context has the certificates.
            self._env |= {"DOCKER_HOST": endpoint.address, "BUILDX_BUILDER": "default"}
            self._env.pop("DOCKER_CONTEXT", None)

    def check(self) -> None:
        """Raise an error with the cure if the command is missing, or cannot use BuildKit."""
        program = self._engine.kind.lower()
        if not (path := shutil.which(program)):
            message = f"a build needs the command `{program}`, which is not on PATH"
            raise LaunchError(Exit.UNAVAILABLE, "build", message, f"Install {self._engine.kind}'s command line.")
        if program == "podman":
            return
        try:
            command = [path, "build", "--help"]
            subprocess.run(command, env=self._env, capture_output=True, check=True, timeout=_CHECK_TIMEOUT_S)
        except (OSError, subprocess.SubprocessError) as error:
            logger.info("%s: %s", error, getattr(error, "stderr", ""))
            message = f"a build needs Docker's buildx plugin, and {path} has none that works"
            hint = (
                "Install the package docker-buildx, or docker-buildx-plugin if Docker came from docker.com.\n"
                "Without root, put the program docker-buildx into ~/.docker/cli-plugins: "
                "https://github.com/docker/buildx#manual-download"
            )
            raise LaunchError(Exit.UNAVAILABLE, "build", message, hint) from None

    def build(self, name: str, request: BuildRequest, on_line: Callable[[BuildLine], None]) -> None:
        """Build an image under that name. An exception from `on_line` ends the build."""
        parent = Path.home() / "snap/docker/common" if self._engine.is_snap else None  # A snap has its own /tmp.
        try:
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="pyg-launch-", dir=parent, ignore_cleanup_errors=True) as folder:
                self._build_in(Path(folder), name, request, on_line)
        except OSError as error:
            hint = "See that the file can be read, and that $TMPDIR, or else /tmp, has room."
            raise LaunchError(Exit.UNAVAILABLE, "build", f"cannot prepare the build: {error}", hint) from None

    def _build_in(self, folder: Path, name: str, request: BuildRequest, on_line: Callable[[BuildLine], None]) -> None:
        (folder / "Dockerfile").write_bytes(request.dockerfile)
        # Podman sends this folder along, as if its path were one of the context.
        (folder / "Dockerfile.dockerignore").write_bytes(b"%b\n%b\n" % (request.ignore, bytes(folder)))
        context = request.context if isinstance(request.context, Path) else _copy(request.context, folder / "context")
        last_lines: deque[str] = deque(maxlen=5)
        with subprocess.Popen(
            ["/bin/sh", "-c", _TIED_TO_STDIN, folder, *self._command(folder, request), f"--tag={name}", context],
            env=self._env | {_SECRET_VARIABLE: request.secret},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            assert process.stdout
            read = _podman_lines if self._engine.kind == "Podman" else _buildkit_lines
            for line in read(_cleaned(process.stdout, request.masked, last_lines.append)):
                on_line(line)
            process.wait()  # Before its stdin is closed.
        if process.returncode:
            self.check()
            raise _build_error(list(last_lines))

    def _command(self, folder: Path, request: BuildRequest) -> list[str]:
        command = ["docker", "build", "--progress=plain"]
        if self._engine.kind == "Podman":
            command = ["podman", f"--url={self._engine.identity.address}", "build", "--format=docker", "--layers"]
            command += [f"--ignorefile={folder}/Dockerfile.dockerignore"]
        command += ["--network=host", f"--file={folder}/Dockerfile"]
        command += [f"--build-arg={name}={value}" for name, value in request.args.items()]
        command += [f"--secret=id=launch,env={_SECRET_VARIABLE}"] if request.secret else []
        return command if request.uses_cache else [*command, "--no-cache"]


def _copy(files: Mapping[str, str | Path], folder: Path) -> Path:
    """Fill a new folder with these files. Links come last, so that nothing is written through one."""
    links = {name for name, source in files.items() if isinstance(source, Path) and source.is_symlink()}
    for name in sorted(files, key=links.__contains__):
        source, copy = files[name], folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, str):
            copy.write_text(source, "utf-8")
            copy.chmod(0o644)
        elif name not in links and source.is_dir():
            copy.mkdir(exist_ok=True)
        elif (name in links or source.is_file()) and not copy.exists():
            shutil.copy2(source, copy, follow_symlinks=False)
    for each, _, _ in os.walk(folder):
        os.chmod(each, 0o755)
    return folder


def _cleaned(output: Iterable[str], secrets: Iterable[str], note: Callable[[str], None]) -> Iterator[str]:
    """Yield the lines without colours and secrets. Each also goes to the debug log and to `note`."""
    masked = sorted((each for each in secrets if len(each) >= _SHORTEST_MASKED), key=len, reverse=True)
    for line in filter(None, (_COLOUR.sub("", each).rstrip() for each in output)):
        for secret in masked:
            line = line.replace(secret, "****")
        logger.debug("build: %s", line[:500])
        note(line)
        yield line


def _buildkit_lines(output: Iterable[str]) -> Iterator[BuildLine]:
    """Read the plain progress of util/progress/progressui/printer.go in https://github.com/moby/buildkit

    A step's title is printed before it is known whether the cache has the step, so it is held back until then.
    """
    titles: dict[str, str] = {}
    for number, text in (found.groups() for line in output if (found := re.match(r"#(\d+) (.*)", line))):
        if base := re.match(r"\[[^]]*internal\] load metadata for (?:docker\.io/(?:library/)?)?(\S+)", text):
            yield BuildLine("base", base[1])
        elif step := re.match(r"\[(?:\S+ )? *(\d+/\d+)\] (?!FROM )(.*)", text):
            if number not in titles:
                titles[number] = f"Step {step[1]} : {step[2]}"
                yield BuildLine("progress", titles[number])
        elif said := re.match(r"\d+\.\d+ (.*)|DONE|ERROR", text):
            if title := titles.get(number):
                titles[number] = ""
                yield BuildLine("step", title)
            if said[1]:
                yield BuildLine("output", said[1])
        elif text.startswith(("transferring context", "exporting layers")):
            yield BuildLine("progress", text)


def _podman_lines(output: Iterable[str]) -> Iterator[BuildLine]:
    """Read the output of imagebuildah/stage_executor.go in https://github.com/containers/buildah"""
    for line in output:
        # An earlier stage is named by its id.
        if base := re.match(r"(?:\[\S+\] )?STEP \d+/\d+: FROM (?:--\S+ )*(?!-|scratch\b|[0-9a-f]{64})(\S+)", line):
            yield BuildLine("base", base[1])
        elif step := re.match(r"(?:\[\S+\] )?STEP (\d+/\d+): (.*)", line):
            yield BuildLine("step", f"Step {step[1]} : {step[2]}")
        elif not line.startswith(("--> ", "Error: ")):
            yield BuildLine("output", line)


def _build_error(last_lines: list[str]) -> LaunchError:
    """Tell a step's own failure, which quotes its command, from one of the engine's that we recognise."""
    said = [*last_lines[-1:], *(line for line in last_lines if line.startswith(("ERROR: ", "Error: ")))]
    reason = re.sub(r"(?i)^(?:error: |failed to (?:build|solve): )+", "", said[-1] if said else "no reason was given")
    if code := re.search(r"(?:exit code:|while running runtime: exit status) (\d+)$", reason):
        reason = f"a step returned the exit code {code[1]}"
    elif (error := engine_error("build the image", reason)).kind != UNRECOGNISED:
        return error
    return LaunchError(Exit.UNAVAILABLE, "build", f"cannot build the image: {reason}")
