"""Running a library's blocking calls on a thread, one after another."""

from __future__ import annotations

import queue
import threading
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rankwatch.backend.blocking.control import ControlChannel
from rankwatch.backend.blocking.pool import Pool, Pooled
from rankwatch.backend.interface import Request, Work
from rankwatch.backend.work import ThreadWork
from rankwatch.ops import signature
from rankwatch.text import ranks
from rankwatch.threads import Latch, start_thread

BlockingCall = Callable[[Any, ControlChannel, Request], None]
"""Runs a request to its end, given a native group of the channel's members."""

_LONGEST_CALL = 35.0
"""A little over the 30 s after which gloo gives up on a silent peer."""


class Worker:
    """The thread that runs the calls among one channel's members, on a native group of its own."""

    def __init__(self, channel: ControlChannel, pool: Pool, call: BlockingCall) -> None:
        self._channel = channel
        self._pool = pool
        self._call = call
        self._pooled: Pooled | None = None
        self._queue: queue.SimpleQueue[tuple[Request, ThreadWork] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = Latch()
        self._error: Exception | None = None

    def run(self, request: Request) -> Work:
        """Queue a call."""
        if self._thread is None:
            self._thread = start_thread(self._serve, "making blocking calls")
        work = ThreadWork()
        self._queue.put((replace(request), work))  # the core takes the tensors out of its own
        return work

    def abort(self) -> None:
        """Fail the calls that have not been entered, here and on the peers."""
        self._channel.shut_down()

    def close(self) -> None:
        """End the thread. One that came back from the library while the interpreter shuts down would abort it."""
        self._channel.shut_down()
        self._queue.put(None)
        if self._thread:
            if not self._stopped.wait(_LONGEST_CALL):
                return
            self._thread.join()
        self._channel.close()
        if self._pooled:
            self._pool.give_back(self._pooled)

    def _serve(self) -> None:
        if not self._stopped.claim():
            return  # an interrupted call had started a thread already
        while queued := self._queue.get():
            request, work = queued
            try:
                if self._error is None:
                    self._run_when_all_agree(request)
            except Exception as error:
                self._error = error.with_traceback(None)
                self._channel.shut_down()
            del queued, request
            work.end(self._error)
        self._stopped.set()

    def _run_when_all_agree(self, request: Request) -> None:
        channel = self._channel
        if not channel.is_open:
            channel.open(None)
        pooled = self._pooled = self._pooled or self._pool.take(channel, None)
        # The library would pair any two ops, and may abort the process on another size.
        mine = zlib.crc32(signature(request).encode())
        signatures = zip(channel.members, channel.exchange(mine), strict=True)
        if others := [rank for rank, theirs in signatures if theirs != mine]:
            raise ValueError(f"{ranks(others)} made another call than this {request.op}, or passed other arguments")
        if request.count:  # a peer may have given up since it answered, and the library would wait for it
            channel.exchange(0)
        self._pooled = None  # unless it ends well
        self._call(pooled.native, channel, request)
        self._pooled = pooled
