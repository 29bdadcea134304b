"""The messages between two launchers: two lengths, a JSON document, and the bytes that the document refers to."""

import json
import struct
from typing import IO, Any

import msgspec

_LENGTHS = struct.Struct(">II")
_BYTES = "\0bytes"


def write(stream: IO[bytes], message: object) -> None:
    """Send a message. It may hold any of the launcher's values."""
    data = bytearray()

    def refer_to(piece: bytes) -> dict[str, list[int]]:
        data.extend(piece)
        return {_BYTES: [len(data) - len(piece), len(data)]}

    text = json.dumps(msgspec.to_builtins(message, builtin_types=[bytes]), default=refer_to).encode()
    stream.write(_LENGTHS.pack(len(text), len(data)) + text + data)
    stream.flush()


def read(stream: IO[bytes]) -> Any:
    """Return the next message, in plain values. Raise EOFError if the stream ends before it is whole."""
    text, data = (_exactly(stream, length) for length in _LENGTHS.unpack(_exactly(stream, _LENGTHS.size)))
    return json.loads(text, object_hook=lambda each: data[slice(*each[_BYTES])] if _BYTES in each else each)


def _exactly(stream: IO[bytes], length: int) -> bytes:
    if len(data := stream.read(length)) < length:
        raise EOFError
    return data
