"""A backend whose members meet through a key-value store."""

from __future__ import annotations

import contextlib
import os
import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from rankwatch.backend.failures import as_comm_error
from rankwatch.backend.interface import Backend

_MOST_MISSES = 16


class Store(Protocol):
    """What meeting needs of a store. The names are c10d's."""

    def set(self, key: str, value: bytes, /) -> object:
        """Store a value, in place of the key's last."""

    def check(self, keys: list[str], /) -> bool:
        """Whether all of these keys are set. It does not block."""

    def multi_get(self, keys: list[str], /) -> Sequence[bytes]:
        """The values of keys that are set."""


class StoreBackend(Backend):
    """A backend that has `post` and `notices` from a store. Its `place` sets `rank`."""

    rank: int
    store_error: type[Exception] = OSError
    """What the store raises when it cannot be reached."""
    store_hint = " Rank 0 hosts the store, and must be running."

    def __init__(self) -> None:
        self._store: Store | None = None
        self._posted: dict[str, set[int]] = {}
        self._store_lock = threading.RLock()

    @abstractmethod
    def open_store(self) -> Store:
        """Connect to the store that all ranks share. It is called at the first need."""

    def store(self) -> Any:
        """What `open_store` has returned."""
        with self._store_lock, self.store_errors():
            if self._store is None:
                self._store = self.open_store()
            return self._store

    def store_errors(self) -> contextlib.AbstractContextManager[None]:
        """A context that turns the store's errors into CommError."""
        return as_comm_error(self.store_error, message="cannot connect: {}" + self.store_hint)

    def stop(self, failed: bool) -> None:
        self._store = None

    def post(self, key: str, notice: bytes, readers: Sequence[int]) -> None:
        with self._store_lock, self.store_errors():
            self.store().set(f"{key}/{self.rank}", notice)

    def notices(self, key: str, authors: Sequence[int]) -> Mapping[int, bytes]:
        # Reading a missing key would block. The absent are asked for a few at a time, in turns.
        with self._store_lock, self.store_errors():
            store, posted = self.store(), self._posted.setdefault(key, set())
            absent = [author for author in authors if author not in posted]
            if absent and store.check([f"{key}/{author}" for author in absent]):
                posted.update(absent)
            elif len(absent) > 1:
                first = int.from_bytes(os.urandom(4), "little") % len(absent)
                turn = (absent[first:] + absent[:first])[:_MOST_MISSES]
                posted.update(author for author in turn if store.check([f"{key}/{author}"]))
            present = [author for author in authors if author in posted]
            found = store.multi_get([f"{key}/{author}" for author in present]) if present else []
            return dict(zip(present, found, strict=True))
