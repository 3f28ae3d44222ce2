"""What the stand-ins for a GPU share: a queue of work that runs behind the host's back."""

import _thread
import queue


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
