"""The ranks' own messages. They go by the backend's notices, so that a faulty collective cannot hide its fault."""

from __future__ import annotations

import itertools
import secrets
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec import msgpack

from rankwatch import CommTimeout, Group
from rankwatch.text import ranks

T = TypeVar("T")

_OPENING = "rankwatch-bench"
_LONGEST_SLEEP = 0.05


class SideChannel:
    """Small collectives on Python values. Every rank makes the same calls, in the same order."""

    def __init__(self, world: Group) -> None:
        self._world, self._backend = world, world.backend
        self._others = range(1, world.size)
        self._rounds = itertools.count()
        self._prefix = self._join() if world.rank else self._open()

    def gather(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        key = self._key()
        if self._world.rank:
            self._post(key, value, [0])
            return []
        return [value, *self._read(key, self._others, kind)]

    def broadcast(self, value: T, kind: type[T]) -> T:
        """Rank 0's value, on every rank."""
        key = self._key()
        if self._world.rank:
            return self._read(key, [0], kind)[0]
        self._post(key, value, self._others)
        return value

    def scatter(self, values: Sequence[T], kind: type[T]) -> T:
        """This rank's item of rank 0's values."""
        key = self._key()
        if self._world.rank:
            return self._read(f"{key}/{self._world.rank}", [0], kind)[0]
        for rank in self._others:
            self._post(f"{key}/{rank}", values[rank], [rank])
        return values[0]

    def _key(self) -> str:
        return f"{self._prefix}/{next(self._rounds)}"

    def _open(self) -> str:
        """A launcher's store outlives a command, so the keys of each get a new prefix."""
        prefix = f"{_OPENING}/{secrets.token_hex(8)}"
        self._post(_OPENING, prefix, self._others)
        self._post(f"{prefix}/heard", self._read(f"{prefix}/here", self._others, str), self._others)
        return prefix

    def _join(self) -> str:
        token, prefix, retries = secrets.token_hex(8), "", self._retries()
        while next(retries):
            if (latest := self._read(_OPENING, [0], str)[0]) != prefix:
                prefix = latest
                self._post(f"{prefix}/here", token, [0])
            heard = self._backend.notices(f"{prefix}/heard", [0])
            if heard and token in _decode(heard[0], list[str]):
                return prefix
        raise self._timeout([0])

    def _post(self, key: str, value: object, readers: Sequence[int]) -> None:
        if readers:
            self._backend.post(key, zlib.compress(msgpack.encode(value), 1), readers)

    def _read(self, key: str, authors: Sequence[int], kind: type[T]) -> list[T]:
        found: dict[int, bytes] = {}
        retries = self._retries()
        while absent := [author for author in authors if author not in found]:
            if not next(retries):
                raise self._timeout(absent)
            found.update(self._backend.notices(key, absent))
        return [_decode(found[author], kind) for author in authors]

    def _retries(self) -> Iterator[bool]:
        """Yield True until the timeout. It sleeps ever longer, to leave the cores to the ranks that are being timed."""
        start = time.monotonic()
        while (waited := time.monotonic() - start) < self._world.timeout:
            yield True
            time.sleep(min(0.0002 + waited / 10, _LONGEST_SLEEP))
        yield False

    def _timeout(self, absent: Sequence[int]) -> CommTimeout:
        return CommTimeout(f"{ranks(absent)} did not answer in {self._world.timeout:g} s; see --timeout")


def _decode(notice: bytes, kind: type[T]) -> T:
    return msgpack.decode(zlib.decompress(notice), type=kind)
