"""The group's timeout for calls on a device, which no thread waits for: the host blocks later, in `.item()`."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING

from rankwatch.threads import start_thread

if TYPE_CHECKING:
    from rankwatch.comm.link import Link

_PERIOD = 0.25
_PATIENCE = 10.0


class Watchdog:
    """It polls a task only once that is overdue, so as to leave the device alone in a healthy job."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    def start(self) -> None:
        if self._thread is None:
            with self._link.lock:
                self._thread = self._thread or start_thread(self._loop, f"watchdog of {self._link.name}")

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(_PATIENCE)

    def _loop(self) -> None:
        while not self._stopping.wait(_PERIOD):
            timeout, now = self._link.timeout, time.monotonic()
            overdue = [task for task in self._link.pending.copy() if 0 < task._ordered_at <= now - timeout]
            overdue.sort(key=lambda task: task._ordered_at)
            stuck = next((task for task in overdue if task._is_certainly_open()), None)
            if stuck and not stuck._is_lost:
                error = stuck._expire(timeout, chosen=False, report=True)
                with contextlib.suppress(OSError):  # now, as the host may never make another call
                    os.write(2, f"rankwatch: warning: {error}\n".encode(errors="backslashreplace"))
