"""Running gloo's blocking calls on a thread, one after another.

Paddle pairs gloo's calls by how many each member has made on the process group, messages included. So a group's
collectives have one lane, and the messages from one rank to another have their own.
"""

from __future__ import annotations

import queue
import threading
import zlib
from dataclasses import replace

from rankwatch import CommError
from rankwatch.backend import Request, Work
from rankwatch.ops import signature
from rankwatch.text import ranks
from rankwatch.threads import Latch, start_thread
from rankwatch_paddle.comm import pool
from rankwatch_paddle.comm.gloo import Gloo
from rankwatch_paddle.comm.lines import Line

_LONGEST_CALL = 35.0
"""gloo gives up on a silent peer after 30 s."""


class Queued(Work):
    __slots__ = ("_ended", "_error")

    def __init__(self) -> None:
        self._ended = Latch()
        self._error: Exception | None = None

    def end(self, error: Exception | None) -> None:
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


class Lane:
    def __init__(self, line: Line, *, is_open: bool) -> None:
        self._line = line
        self._is_open = is_open
        self._pooled: pool.Pooled | None = None
        self._calls: queue.SimpleQueue[tuple[Request, Queued] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = Latch()
        self._error: Exception | None = None

    def run(self, request: Request) -> Work:
        if self._thread is None:
            self._thread = start_thread(self._serve, "calling gloo")
        work = Queued()
        self._calls.put((replace(request), work))  # the core takes the tensors out of its own
        return work

    def abort(self) -> None:
        self._line.hang_up()

    def close(self) -> None:
        """A thread that comes back from gloo while the interpreter shuts down would abort the process."""
        self._line.hang_up()
        self._calls.put(None)
        if self._thread:
            if not self._stopped.wait(_LONGEST_CALL):
                return
            self._thread.join()
        self._line.close()
        if self._pooled:
            pool.give_back(self._pooled)

    def _serve(self) -> None:
        if not self._stopped.claim():
            return  # an interrupted call had started a thread already
        while call := self._calls.get():
            request, work = call
            try:
                if self._error is None:
                    self._call(request)
            except Exception as error:
                self._error = error.with_traceback(None)
                self._line.hang_up()
            del call, request
            work.end(self._error)
        self._stopped.set()

    def _call(self, request: Request) -> None:
        line = self._line
        if not self._is_open:
            line.open(None)
            self._is_open = True
        pooled = self._pooled = self._pooled or pool.take("gloo", line, None)
        # gloo would abort the process on another size, and pair any two ops.
        mine = zlib.crc32(signature(request).encode())
        if others := [rank for rank, theirs in zip(line.members, line.exchange(mine), strict=True) if theirs != mine]:
            raise ValueError(f"{ranks(others)} made another call than this {request.op}, or passed other arguments")
        if request.count:  # a peer may have given up since it spoke, and gloo would wait 30 s for it
            line.exchange(0)
        self._pooled = None  # unless it ends well
        Gloo(pooled.process_group, line).run(request)
        self._pooled = pooled
