"""Telling what the job's signal handlers raise from rankwatch's own errors.

A handler runs between any two lines, rankwatch's included. What it raises is the job's, and must reach the job.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import inspect
import signal
import traceback
from collections.abc import Callable
from itertools import pairwise
from types import CodeType, FrameType
from typing import TypeVar

from rankwatch.stack import is_ours

T = TypeVar("T")


def is_the_jobs(error: BaseException) -> bool:
    """Whether an exception that came up in rankwatch's code is none of its own, such as KeyboardInterrupt."""
    return not isinstance(error, Exception) or raised_by_signal_handler(error)


def raised_by_signal_handler(error: BaseException) -> bool:
    """Whether the exception's traceback passes through one of the job's signal handlers."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    codes = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    return any(frame.f_code in codes or _was_given(frame, caller) for caller, frame in pairwise(frames))


def _code_of(handler: object) -> CodeType | None:
    handler = getattr(handler, "func", handler)  # a partial
    method = type(handler).__call__ if callable(handler) else None
    return getattr(handler, "__code__", None) or getattr(method, "__code__", None)


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """Whether it was called as a handler is. One that has put another in its place is known only by that."""
    if is_ours(frame.f_code.co_filename):
        return False
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest) if rest else ()
    given = [*(values.get(name) for name in names), *(extra if isinstance(extra, tuple) else ())]
    has_deleted_them = sum(name not in values for name in names) >= 2 or bool(rest and rest not in values)
    return has_deleted_them or any(value is interrupted for value in given)


def uninterrupted(call: Callable[..., T], *args: object) -> T:
    """Make a short native call that would fail on a signal. The job's handlers run once it has returned."""
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        return call(*args)
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, before)  # a handler could raise in `signal`'s wrapper of it


class ignoring:
    """`contextlib.suppress` that lets through what a signal handler raises. TimeoutError is an OSError."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        return isinstance(error, self._kinds) and not raised_by_signal_handler(error)
