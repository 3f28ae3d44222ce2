"""Works for libraries that show a call's end only by returning from a blocking function."""

from __future__ import annotations

import functools
import threading
from abc import abstractmethod

from rankwatch.backend.interface import Work
from rankwatch.errors import CommError
from rankwatch.threads import Latch, start_thread

_FIRST_WAIT = 0.001
"""Time for a new thread to find that its call had ended already."""


class ThreadWork(Work):
    """A call that another thread runs, and ends with `end`."""

    __slots__ = ("_ended", "_error")

    def __init__(self) -> None:
        self._ended = Latch()
        self._error: BaseException | None = None

    def claim(self) -> bool:
        """True for the first thread that asks, which is then the one to end it."""
        return self._ended.claim()

    def end(self, error: BaseException | None) -> None:
        """Say that the call has finished, or has failed with that error."""
        self._error = error
        self._ended.set()

    def poll(self) -> bool:
        return self.wait(0.0)

    def wait(self, timeout: float) -> bool:
        if not self._ended.wait(timeout):
            return False
        if self._error:
            raise CommError(f"the call failed: {self._error}") from self._error
        return True


class BlockingWork(Work):
    """A call that ends only inside `block`. A thread does that for whoever polls it, or waits with a timeout.

    The thread is added to `threads`, for the connection to join once it has aborted its calls.
    """

    __slots__ = ("_has_thread", "_threads", "on_thread")

    def __init__(self, threads: set[threading.Thread]) -> None:
        self._threads = threads
        self._has_thread = False
        self.on_thread: ThreadWork | None = None
        """Set once the waiting is a thread's. Nothing else may block on the call from then on."""

    @abstractmethod
    def block(self) -> None:
        """Wait for as long as the call takes, and raise if it fails."""

    def has_ended(self) -> bool:
        """Whether the call has ended in a wait of the subclass's own, so that `block` must not be called."""
        return False

    def poll(self) -> bool:
        return self.wait(0.0)

    def wait(self, timeout: float) -> bool:
        if self.on_thread is None:
            if self.has_ended():
                return True
            self.on_thread = ThreadWork()
        if not self._has_thread:
            self._threads.add(start_thread(functools.partial(self._run, self.on_thread), "waiting for a call"))
            self._has_thread = True
            timeout = max(timeout, _FIRST_WAIT)
        return self.on_thread.wait(timeout)

    def _run(self, work: ThreadWork) -> None:
        if not work.claim():
            return  # an interrupted wait had started a thread already
        try:
            self.block()
        except Exception as error:
            work.end(error.with_traceback(None))
        else:
            work.end(None)
        # Here, as freeing a Thread runs a weak reference's callback, which would swallow a signal handler's exception.
        self._threads.difference_update([thread for thread in self._threads.copy() if not thread.is_alive()])
