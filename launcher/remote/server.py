"""The host's end of a connection: it answers calls from stdin until that ends."""

import inspect
import logging
import os
import threading
from collections.abc import Iterable
from importlib import import_module
from typing import Any, get_type_hints

import msgspec

from launcher import __version__
from launcher.debug_log import CallbackHandler
from launcher.errors import as_launch_error, suppress_and_log
from launcher.remote import frames, ssh
from launcher.remote.calls import CALLABLE, identity
from launcher.timing import notices


def serve(log_file: object) -> None:
    """Serve the client on our streams. `log_file` is where an unexpected error will be found."""
    requests, answers, lock = open(os.dup(0), "rb"), open(os.dup(1), "wb"), threading.Lock()  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # No child and no stray `print` may touch the connection.
    os.dup2(2, 1)

    def send(**message: object) -> None:
        with lock:
            frames.write(answers, message)

    def pass_on(notice: str) -> None:
        with suppress_and_log("pass on a notice", OSError):  # A submission goes on without its client.
            send(notice=notice)

    answers.write(b"\n" + ssh.MARK + b"\n")
    notices.handlers = [CallbackHandler(pass_on, logging.WARNING)]
    with suppress_and_log("talk to the client", EOFError, ConnectionError):
        send(version=__version__, identity=identity())
        while request := frames.read(requests):
            try:
                for value in _values(request["call"], request["arguments"]):
                    send(value=value)
                send(done=True)
            except Exception as error:
                if isinstance(error, BrokenPipeError):
                    raise
                send(error=as_launch_error(error, log_file).args)


def _values(name: str, arguments: dict[str, Any]) -> Iterable[Any]:
    import_module(name.partition(":")[0])
    function = CALLABLE[name]
    signature, kinds = inspect.signature(function), get_type_hints(function)
    bound = signature.bind_partial()
    for key, value in arguments.items():
        is_several = signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
        kind = tuple[kinds[key], ...] if is_several else kinds[key]  # type: ignore[valid-type]
        bound.arguments[key] = msgspec.convert(value, kind, builtin_types=[bytes])
    result = function(*bound.args, **bound.kwargs)
    return result if inspect.isgeneratorfunction(function) else [result]
