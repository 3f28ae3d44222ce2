"""The group's timeout for calls on a device, which no thread waits for: the host blocks later, in `.item()`."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from rankwatch.comm.handle import Task, TaskOwner
from rankwatch.threads import start_thread

_PERIOD = 0.25
_LONGEST_JOIN = 10.0


class TimeoutThread:
    """Times out a group's calls on a device. It polls one only once that is overdue, to leave a healthy job alone."""

    def __init__(self, group: TaskOwner) -> None:
        self._group = group
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        """Start the thread, unless it runs."""
        if self._thread is None:
            with self._lock:
                self._thread = self._thread or start_thread(self._loop, f"timeouts of {self._group.name}")

    def stop(self) -> None:
        """End the thread, and wait for it."""
        self._stopping.set()
        if self._thread:
            self._thread.join(_LONGEST_JOIN)

    def _loop(self) -> None:
        while not self._stopping.wait(_PERIOD):
            timeout = self._group.timeout
            stuck = self._oldest_open(ordered_by=time.monotonic() - timeout)
            if stuck and not stuck._is_lost:
                error = stuck._expire(timeout, chosen=False, report=True)
                with contextlib.suppress(OSError):  # now, as the host may never make another call
                    os.write(2, f"rankwatch: warning: {error}\n".encode(errors="backslashreplace"))

    def _oldest_open(self, ordered_by: float) -> Task | None:
        overdue = [task for task in self._group.pending.copy() if 0 < task._ordered_at <= ordered_by]
        overdue.sort(key=lambda task: task._ordered_at)
        return next((task for task in overdue if task._is_certainly_open()), None)
