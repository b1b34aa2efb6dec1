"""Length-prefixed pickles, for the socket pair that only the server and its engine process hold."""

import asyncio
import pickle
import struct
from collections.abc import Callable
from typing import Any

_HEADER = struct.Struct("<Q")  # the payload's size in bytes


def encode_message(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(len(payload)) + payload


def read_message(read_bytes: Callable[[int], bytes]) -> Any:
    """Read one message. Raise `EOFError` or `ConnectionError` if the peer closed the socket."""
    [size] = _HEADER.unpack(_read_exactly(read_bytes, _HEADER.size))
    return pickle.loads(_read_exactly(read_bytes, size))


async def read_message_async(reader: asyncio.StreamReader) -> Any:
    """Read one message from `reader`. Raise the same exceptions as `read_message`."""
    [size] = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return pickle.loads(await reader.readexactly(size))


def _read_exactly(read_bytes: Callable[[int], bytes], size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        chunk = read_bytes(size - len(data))
        if not chunk:
            raise EOFError(f"The socket closed after {len(data)} of {size} bytes.")
        data += chunk
    return data
