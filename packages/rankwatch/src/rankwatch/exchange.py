"""The place where the watchers of one job leave each other messages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable


class Exchange(ABC):
    """Bytes under names such as `3/nodes/host-81f0`. Others may see a change late, and changes in any order.

    Each method may raise OSError, or block. One thread calls them, which nothing else waits for.
    """

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Replace the whole of it."""

    @abstractmethod
    def get(self, name: str, most: int) -> bytes | None:
        """Its first `most` bytes, or None if there is no such name."""

    @abstractmethod
    def names(self, prefix: str) -> Iterable[str]:
        """The parts that come next after a prefix, which is empty or ends in a slash."""

    @abstractmethod
    def claim(self, name: str) -> bool:
        """True for one caller only, ever."""
