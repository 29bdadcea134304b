"""Keeps the bytecode that Python cannot keep itself, because a module's folder is read-only, as the image's are.

An entry is named after its source's text and path, so edited code never finds an old one.
"""

import marshal
import os
import sys
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader  # type: ignore[import-not-found,unused-ignore]
from _imp import source_hash

from . import reporting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def attach() -> None:
    """Look in the cache whenever Python has found no bytecode and is about to compile."""
    folder, compile_source = os.environ[reporting.BYTECODE_VARIABLE], SourceFileLoader.source_to_code

    def source_to_code(loader: "Any", data: "Any", path: "Any", *more: "Any", **options: "Any") -> "Any":
        if not isinstance(data, bytes) or os.access(os.path.dirname(path), os.W_OK):
            return compile_source(loader, data, path, *more, **options)
        how = ascii((MAGIC_NUMBER, sys.flags.optimize, path, more, options)).encode()
        file = os.path.join(folder, source_hash(0, how + data).hex())
        code = _load(file)
        if code is None:
            code = compile_source(loader, data, path, *more, **options)
            _save(file, marshal.dumps(code))
        return code

    # Python leaves importlib's frames out of a SyntaxError's traceback, unless another file's lies between them.
    source_to_code.__code__ = source_to_code.__code__.replace(co_filename=compile_source.__code__.co_filename)
    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign,assignment,unused-ignore]


def _load(file: str) -> object:
    try:
        with open(file, "rb") as stream:
            return marshal.loads(stream.read())
    except FileNotFoundError:
        return None
    except (OSError, EOFError, ValueError, TypeError) as error:
        reporting.log_error(f"cannot read bytecode from the cache: {error!r}")
        return None


def _save(file: str, data: bytes) -> None:
    """Other runs may read or write the same entry meanwhile."""
    draft = f"{file}.{os.urandom(4).hex()}"
    try:
        os.makedirs(os.path.dirname(file), exist_ok=True)
        try:
            with open(draft, "wb") as stream:
                stream.write(data)
            os.replace(draft, file)
        finally:
            if os.path.exists(draft):  # As on a full disk, where each import would leave one.
                os.unlink(draft)
    except OSError as error:
        reporting.log_error(f"cannot write bytecode to the cache: {error!r}")
