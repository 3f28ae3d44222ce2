"""The notices by which members meet. MPI has no store, so they are messages."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

_TAG = 0


class Notices:
    """This rank's notices, and those that it has received."""

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._lock = threading.Lock()
        self._sending: list[Any] = []
        self._received: dict[str, dict[int, bytes]] = {}
        self._posted: dict[str, tuple[bytes, set[int]]] = {}

    def post(self, key: str, notice: bytes, readers: Sequence[int]) -> None:
        """Send a notice, in place of this rank's last under that key."""
        with self._lock:
            # Also to those who have asked, and so take this rank for a member of their group.
            told = {*readers, *(rank for rank, theirs in self._received.get(key, {}).items() if theirs)}
            self._posted[key] = (notice, told)
            for reader in told:
                self._send(key, notice, reader)

    def latest(self, key: str, authors: Sequence[int]) -> dict[int, bytes]:
        """The latest notices of those ranks that have arrived."""
        with self._lock:
            self._receive()
            received = self._received.get(key, {})
            return {author: received[author] for author in authors if author in received}

    def close(self) -> None:
        """Receive what is left. MPI_Finalize complains of messages that nobody has received."""
        with self._lock:
            self._posted.clear()
            self._receive()

    def _send(self, key: str, notice: bytes, reader: int) -> None:
        self._sending.append(self._communicator.isend((self._communicator.rank, key, notice), reader, _TAG))

    def _receive(self) -> None:
        while message := self._communicator.improbe(tag=_TAG):
            author, key, notice = message.recv()
            self._received.setdefault(key, {})[author] = notice
            mine, told = self._posted.get(key, (b"", set()))
            if mine and notice and author not in told:
                told.add(author)
                self._send(key, mine, author)
        self._sending = [request for request in self._sending if not request.Test()]
