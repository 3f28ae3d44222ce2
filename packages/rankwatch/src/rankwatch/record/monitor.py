"""The one thread that rankwatch adds to a rank."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable

from rankwatch.record.guard import Guard

PERIOD = 0.2
_PATIENCE = 2.0


class Monitor:
    """Calls `tick` five times a second, unless paused.

    It is no `threading.Thread`: a job that joins every thread it can list would wait for it for ever.
    """

    def __init__(self, poll: Callable[[], None], guard: Guard) -> None:
        self._poll = poll
        self._shielded_tick = guard.shield(self.tick)
        self._callbacks: list[Callable[[], None]] = []
        self.reset()

    def reset(self) -> None:
        """Start again with no thread, as a forked child does."""
        self.native_id = 0
        self._busy = threading.RLock()
        self._pauses = 0
        self._running = threading.Event()
        self._stopping = threading.Event()

    def each_tick(self, callback: Callable[[], None]) -> None:
        """Have the thread call this at each tick, before the tasks are polled."""
        self._callbacks.append(callback)

    def tick(self) -> None:
        """Run the callbacks, and poll the open tasks."""
        for callback in self._callbacks:
            callback()
        self._poll()

    def start(self) -> None:
        """Start the thread, unless it runs."""
        if not self._running.is_set():
            _thread.start_new_thread(self._loop, ())
            self._running.wait(_PATIENCE)

    def pause(self) -> None:
        """Return once no tick runs. None starts until `resume`."""
        with self._busy:
            self._pauses += 1

    def resume(self) -> None:
        """Undo one `pause`."""
        with self._busy:
            self._pauses -= 1

    def stop(self) -> None:
        """End the thread. One that is inside native code while the interpreter shuts down aborts the process."""
        self._stopping.set()
        if self._busy.acquire(timeout=_PATIENCE):
            self._busy.release()

    def _loop(self) -> None:
        self.native_id = threading.get_native_id()
        self._running.set()
        while not self._stopping.wait(PERIOD):
            with self._busy:
                if not self._pauses and not self._stopping.is_set():
                    self._shielded_tick()
