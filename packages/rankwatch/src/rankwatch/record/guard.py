"""Keeps a fault of the recorder or of an adapter from reaching the job."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, ParamSpec, TypeVar

from rankwatch.interrupts import ignoring, is_the_jobs

P = ParamSpec("P")
T = TypeVar("T")

After = Callable[[Any, BaseException | None], None]
"""Takes a call's result, or else the exception that it raised."""

_not_resumable: set[CodeType] = set()


def not_resumable(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that leaves the journal unsound if a signal handler cuts it short. Recording then stops."""
    _not_resumable.add(function.__code__)
    return function


class Guard:
    """Runs the recording code, and switches recording off at its first error.

    `stop` is called with that error. `end_waits` is called on a thread in which a signal handler has raised.
    """

    def __init__(self, stop: Callable[[BaseException | None], None], end_waits: Callable[[], None]) -> None:
        self.enabled = True
        self._stop = stop
        self._end_waits = end_waits
        self.conclude = self.shield(lambda after, result, error: after and after(result, error))
        """Calls an `After`, if there is one, shielded."""
        self.safely = self.shield(lambda action, argument: action(argument))
        """Calls `action(argument)`, shielded."""

    def shield(self, function: Callable[P, T]) -> Callable[P, T | None]:
        """See `Recorder.shield`."""

        @functools.wraps(function)
        def shielded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            if not self.enabled:
                return None
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                if self.handle(error):
                    raise
                return None

        return shielded

    def around(self, before: Callable[..., After | None]) -> Callable[[Callable[..., T]], Callable[..., T]]:
        """See `Recorder.around`."""
        shielded = self.shield(before)

        def decorate(original: Callable[..., T]) -> Callable[..., T]:
            def wrapper(*args: object, **kwargs: object) -> T:
                after = None
                try:
                    after = shielded(*args, **kwargs)
                    result = original(*args, **kwargs)
                    pending, after = after, None
                    if pending:
                        self.conclude(pending, result, None)
                    return result
                except BaseException as error:
                    self.conclude(after, None, error)
                    self.recover(error)
                    raise

            return wrapper

        return decorate

    def around_method(self, name: str, before: Callable[..., After | None]) -> Callable[[Callable[..., T]], Any]:
        """`around` for a pybind method that a Python subclass may override.

        pybind calls the wrapper back without end, unless its frame has the method's name and the object as its first
        argument.
        """
        shielded, conclude, recover = self.shield(before), self.conclude, self.recover

        def decorate(original: Callable[..., T]) -> Any:
            def method(owner: Any, *args: object, **kwargs: object) -> T:
                after = None
                try:
                    after = shielded(owner, *args, **kwargs)
                    result = original(owner, *args, **kwargs)
                    pending, after = after, None
                    if pending:
                        conclude(pending, result, None)
                    return result
                except BaseException as error:
                    conclude(after, None, error)
                    recover(error)
                    raise

            method.__code__ = method.__code__.replace(co_name=name)
            return method

        return decorate

    def handle(self, error: BaseException) -> bool:
        """Take an exception from the recording code. Say whether it is the job's, and otherwise stop recording."""
        if self.recover(error):
            return True
        if self.enabled:
            self.give_up(error)  # the journal may now miss a call, and must no longer be believed
        return False

    def recover(self, error: BaseException) -> bool:
        """Say whether an exception is the job's, from a signal handler. If so, end the waits that it has cut short."""
        if not is_the_jobs(error):
            return False
        if self.enabled and any(frame.f_code in _not_resumable for frame, _ in traceback.walk_tb(error.__traceback__)):
            self.give_up(error)
        with ignoring(Exception):
            if self.enabled:
                self._end_waits()
        return True

    def give_up(self, error: BaseException | None = None) -> None:
        """Stop recording for good, with a warning if there is an error."""
        self.enabled = False
        self._stop(error)
