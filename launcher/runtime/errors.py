"""The errors that a runtime raises. Any other refusal by the engine is a plain LaunchError."""

from launcher.diagnosis import diagnose_engine
from launcher.errors import Exit, LaunchError, TransientError

UNRECOGNISED = "engine"
"""The `kind` of an engine's error whose cause we do not know."""


class EngineDownError(TransientError):
    """The engine refuses connections, or dropped one. The request may have been carried out all the same."""


class EngineTimeoutError(TransientError):
    """The engine accepted the connection and did not answer. It may still carry out the request."""


class ContainerGoneError(LaunchError):
    """The container was removed, or the engine has lost track of how it ended."""


def engine_error(doing: str, said: str) -> LaunchError:
    """Build the error `cannot {doing}: {said}`, with the cause and hint where we recognise the engine's words."""
    message = f"cannot {doing}: {said}"
    found = diagnose_engine(said)
    if found is None:
        return LaunchError(Exit.UNAVAILABLE, UNRECOGNISED, message, "`launch doctor` checks the host.")
    return LaunchError(Exit.UNFIT if found.cause == "driver" else Exit.UNAVAILABLE, found.cause, message, found.hint)


def engine_down(doing: str) -> EngineDownError:
    """Build the error for an engine that cannot be reached."""
    hint = "Start it (`sudo systemctl start docker`), or point DOCKER_HOST at one that runs."
    return EngineDownError(Exit.UNAVAILABLE, "engine_down", f"cannot {doing}: Docker does not answer", hint)


def container_gone(doing: str) -> ContainerGoneError:
    """Build the error for a container that no longer exists."""
    return ContainerGoneError(Exit.UNAVAILABLE, UNRECOGNISED, f"cannot {doing}: it no longer exists")
