"""What one check has to work with on one rank."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rankwatch.comm.group import Group

TIMEOUT = 30.0


class CheckContext:
    """One check's groups and failures, on one rank."""

    def __init__(self, world: Group, device: str, folder: Path, name: str) -> None:
        self.world = world
        self.device = device
        self.support = world.support[device]
        self.failures: list[str] = []
        self._folder = folder
        self._name = name
        self._groups: list[Group] = []
        self._barriers = itertools.count()

    def group(self, name: str = "all", ranks: Iterable[int] | None = None) -> Group:
        """Declare a group of this check's own, so that what it breaks does not reach the next."""
        self._groups.append(self.world.subgroup(ranks or range(self.world.size), f"{self._name}-{name}"))
        return self._groups[-1]

    def require(self, condition: object, failure: str) -> None:
        """Note a failure unless the condition holds."""
        if not condition:
            self.failures.append(failure)

    @contextlib.contextmanager
    def raises(self, kind: type[Exception], what: str) -> Iterator[list[Exception]]:
        """Note a failure unless the block raises that error. It yields a list that gets the error."""
        caught: list[Exception] = []
        try:
            yield caught
        except kind as error:
            caught.append(error)
        except Exception as error:
            self.failures.append(f"{what} raised {error!r}, not {kind.__name__}")
        else:
            self.failures.append(f"{what} did not raise {kind.__name__}")

    def barrier(self, label: object = None) -> None:
        """A barrier that does not depend on the backend. A rank that has left the check counts as there."""
        label = next(self._barriers) if label is None else label
        self._mark(label, self.world.rank).touch()
        ranks = range(self.world.size)
        if not eventually(lambda: all(self._mark(label, r).exists() or self._mark("end", r).exists() for r in ranks)):
            self.failures.append("another rank is stuck in this check")

    def end(self) -> None:
        """Wait for the other ranks, and close the groups."""
        self.barrier("end")
        for group in self._groups:
            try:
                if self.failures:
                    group.abort()
                group.close()
            except Exception as error:
                self.failures.append(f"closing {group} raised {error!r}")

    def _mark(self, label: object, rank: int) -> Path:
        return self._folder / f"{self._name}.{label}.{rank}"


def eventually(condition: Callable[[], object], within: float = 2 * TIMEOUT) -> bool:
    """Whether a condition comes true within so many seconds."""
    deadline = time.monotonic() + within
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True
