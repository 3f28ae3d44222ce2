"""What the collectives API raises."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from rankwatch.verdict import Verdict


class RankwatchError(Exception):
    """The base of every error that rankwatch raises."""


class BackendNotFound(RankwatchError, LookupError):
    """No backend has that name, or it or its framework is not installed."""


class LaunchError(RankwatchError, RuntimeError):
    """The process was not started in a way that tells it its rank."""


class Unsupported(RankwatchError, NotImplementedError):
    """The backend lacks an op, dtype, reduce op or device. Nothing was sent."""


class InvalidArgument(RankwatchError, ValueError):
    """A rank, shape, dtype or device does not fit the call. Nothing was sent."""


class NotAMember(RankwatchError, ValueError):
    """This rank used a group that it is not in."""


class GroupClosed(RankwatchError, RuntimeError):
    """The group was closed or aborted before this call."""


class GroupConflict(RankwatchError, ValueError):
    """One name was declared with two sets of members."""


class CommError(RankwatchError, RuntimeError):
    """A call failed on its way, as when a peer is lost."""


class CommAborted(CommError):
    """This rank aborted the group while the call was unfinished."""


class CommTimeout(CommError, TimeoutError):
    """A wait ran out.

    try:
        task.wait(timeout=30)
    except CommTimeout as error:
        print(error.task, error.verdict and error.verdict.culprits)
    """

    def __init__(self, message: str, task: Any = None, ask: Callable[[], Verdict | None] | None = None) -> None:
        super().__init__(message)
        self.task = task
        """The call's `rankwatch.Task`, or None. It can be waited for again, unless its group was aborted."""
        self._ask = ask

    @cached_property
    def verdict(self) -> Verdict | None:
        """The watcher's view of the wait; None where no watcher runs."""
        return self._ask() if self._ask else None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, {"verdict": self.verdict}  # a task belongs to its process
