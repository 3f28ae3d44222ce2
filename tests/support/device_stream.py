"""What the stand-ins for a GPU share: a queue of work that runs behind the host's back."""

import _thread
import queue
import time


class Stream:
    def __init__(self):
        self.cuda_stream = id(self)
        self._queue = queue.SimpleQueue()
        _thread.start_new_thread(self._run, ())

    def _run(self):
        while True:
            self._queue.get()()

    def enqueue(self, action):
        self._queue.put(action)

    def wait_event(self, event):
        self.enqueue(event.reached.wait)


class Timed:
    """The part of an event that keeps the time at which its stream reached it."""

    def __init__(self, enable_timing=False):
        self._keeps_time = enable_timing

    def reach(self):
        self._at = time.perf_counter()
        self.reached.set()

    def synchronize(self):
        self.reached.wait()

    def elapsed_time(self, later):
        assert self._keeps_time and later._keeps_time and self.reached.is_set() and later.reached.is_set()
        return (later._at - self._at) * 1000
