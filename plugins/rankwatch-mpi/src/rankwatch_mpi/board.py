"""The notices by which members meet. MPI has no store, so they are messages."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

_TAG = 0


class Board:
    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._lock = threading.Lock()
        self._sending: list[Any] = []
        self._heard: dict[str, dict[int, bytes]] = {}
        self._posted: dict[str, tuple[bytes, set[int]]] = {}

    def post(self, key: str, notice: bytes, readers: Sequence[int]) -> None:
        with self._lock:
            # Also to those who have asked, and so take this rank for a member of their group.
            told = {*readers, *(rank for rank, theirs in self._heard.get(key, {}).items() if theirs)}
            self._posted[key] = (notice, told)
            for reader in told:
                self._send(key, notice, reader)

    def notices(self, key: str, authors: Sequence[int]) -> dict[int, bytes]:
        with self._lock:
            self._receive()
            heard = self._heard.get(key, {})
            return {author: heard[author] for author in authors if author in heard}

    def close(self) -> None:
        """MPI_Finalize complains of messages that nobody has received."""
        with self._lock:
            self._posted.clear()
            self._receive()

    def _send(self, key: str, notice: bytes, reader: int) -> None:
        self._sending.append(self._communicator.isend((self._communicator.rank, key, notice), reader, _TAG))

    def _receive(self) -> None:
        while message := self._communicator.improbe(tag=_TAG):
            author, key, notice = message.recv()
            self._heard.setdefault(key, {})[author] = notice
            mine, told = self._posted.get(key, (b"", set()))
            if mine and notice and author not in told:
                told.add(author)
                self._send(key, mine, author)
        self._sending = [request for request in self._sending if not request.Test()]
