"""Messages between processes: JSON plus raw arrays. Never a pickle, which could run code."""

import json
import struct
from typing import IO, Any

import numpy as np

MAX_BYTES = 2**30
_LENGTH = struct.Struct("<Q")


def send(stream: IO[bytes], message: object) -> None:
    arrays: list[bytes] = []

    def encode(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.hasobject:
            raise TypeError(f"A {type(value).__name__} cannot be sent to another process.")
        arrays.append(value.tobytes())
        return {"__array__": value.dtype.name, "shape": value.shape}

    header = json.dumps(message, default=encode).encode()
    for chunk in (header, *arrays):
        stream.write(_LENGTH.pack(len(chunk)))
        stream.write(chunk)
    stream.flush()


def receive(stream: IO[bytes], most: int = MAX_BYTES) -> Any:
    """Raises EOFError when the sender is gone, and ValueError when the message is damaged."""
    budget = most

    def read(size: int) -> bytes:
        data = stream.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def chunk() -> bytes:
        nonlocal budget
        (size,) = _LENGTH.unpack(read(_LENGTH.size))
        budget -= size
        if budget < 0:
            raise ValueError(f"a message is over the limit of {most / 2**20:g} MB")
        return read(size)

    def decode(value: dict[str, Any]) -> object:
        if "__array__" not in value:
            return value
        return np.frombuffer(chunk(), value["__array__"]).reshape(value["shape"])

    try:
        return json.loads(chunk(), object_hook=decode)
    except (TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"a message is damaged: {error}") from error
