"""A watcher's message as bytes: `RWX`, the format, and MessagePack under zlib."""

from __future__ import annotations

import zlib
from typing import TypeVar

import msgspec

T = TypeVar("T")

FORMAT = 1
LARGEST = 16 * 1024 * 1024
"""The most bytes of one message, compressed or not."""
_MAGIC = b"RWX"


class DamagedMessage(ValueError):
    """A message cannot be decoded. Its text is worded to follow the name of the file."""


def encode(message: object) -> bytes:
    """Return the bytes of a message."""
    return _MAGIC + bytes([FORMAT]) + zlib.compress(_pack(message), 1)


def _pack(message: object) -> bytes:
    try:
        return msgspec.msgpack.encode(message)
    except UnicodeEncodeError:  # a file name or an exception's text that was no UTF-8
        return msgspec.msgpack.encode(_escaped(msgspec.to_builtins(message, builtin_types=(bytes,))))


def _escaped(value: object) -> object:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_escaped(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def decode(data: bytes, kind: type[T], largest: int = LARGEST) -> T:
    """Return the message in `data`. It raises DamagedMessage."""
    if len(data) > largest:
        raise DamagedMessage(f"is larger than {largest >> 20} MB")
    if len(data) < 4 or not data.startswith(_MAGIC):
        raise DamagedMessage("is not a watcher's" if data else "is empty")
    if data[3] != FORMAT:
        raise DamagedMessage(f"has format {data[3]}, and this rankwatch reads {FORMAT}")
    try:
        inflater = zlib.decompressobj()
        plain = inflater.decompress(data[4:], largest)
        if not inflater.eof:
            raise DamagedMessage(f"is larger than {largest >> 20} MB" if len(plain) >= largest else "is cut short")
        return msgspec.msgpack.decode(plain, type=kind)
    except (zlib.error, msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise DamagedMessage("is damaged") from error
