"""A watcher's place among the others: which run it belongs to, that run's clock, and whether it is the judge."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable

from rankwatch.exchange import Exchange
from rankwatch.journal import spool
from rankwatch.watch.cluster import messages
from rankwatch.watch.cluster.collector import LEAST_PATIENCE, stretch
from rankwatch.watch.cluster.messages import Board, Ruling

_DRIFT = 1e-4
"""The most that two clocks part in a second."""
_HALF_LIFE = 120.0
"""Of patience. A folder that always lags keeps it up; one stall, or a suspended job, must not."""


def clock() -> str:
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/time")
    return f"{spool.place()[0]} {namespace}"


class Membership:
    def __init__(self, exchange: Exchange) -> None:
        self.run = 0
        self.term = 0
        """Its own, while it is the judge."""
        self.board: Board | None = None
        self.offset = 0.0
        self.patience = LEAST_PATIENCE
        self.moved_at = self._looked_at = time.monotonic()
        """When the board last changed."""
        self.clock = clock()
        self._exchange = exchange
        self._contested = self._newest = 0
        self._contested_at = -math.inf

    @property
    def now(self) -> float:
        """On the run's clock, which is the first judge's."""
        return time.monotonic() + self.offset

    def join(self, is_in_a_hurry: Callable[[], bool] = bool) -> bool:
        """Return whether it has begun a new run."""
        while True:
            latest = max(messages.latest_run(self._exchange), self._newest)
            if latest and self._enter(latest, is_in_a_hurry):
                return False
            self._newest = latest + 1
            if self._exchange.claim(f"{self._newest}/terms/1"):
                self.run, self.term = self._newest, 1
                return True

    def follow_newer_run(self) -> bool:
        """A watcher that found the board still for too long has begun one, though this one was alive."""
        latest = messages.latest_run(self._exchange)
        is_new, self._newest = latest > max(self.run, self._newest), max(latest, self._newest)
        return is_new and self._enter(latest)

    def look(self) -> None:
        """Read the board. Step down if another has taken over, and take over if the judge has gone."""
        started = time.monotonic()
        self.patience = max(LEAST_PATIENCE, self.patience * 0.5 ** (min(started - self._looked_at, 5.0) / _HALF_LIFE))
        self._looked_at = started
        board, held = self._read(self.run), self.board
        if board and board.term > self.term and (held is None or (board.term, board.now) > (held.term, held.now)):
            if held and board.term == held.term:
                self.patience = stretch(self.patience, started - self.moved_at)
            self._take(board)
        elif not self.term and held:
            is_left = (held.is_vacant or held.is_closed) and self._contested <= held.term
            if is_left or started - max(self.moved_at, self._contested_at) > self.patience:
                self._contested, self._contested_at = max(self._contested, held.term) + 1, started
                if not self.follow_newer_run() and self._exchange.claim(f"{self.run}/terms/{self._contested}"):
                    self.term = self._contested

    def post(self, watchers: int, ruling: Ruling, *, is_vacant: bool = False, is_closed: bool = False) -> None:
        status = spool.process_status(os.getpid())
        process = (spool.place()[1], os.getpid(), status.start_ticks if status else 0)
        clock = (self.now, self.clock, self.offset)
        board = Board(self.term, *clock, process, watchers, self.patience, ruling, is_vacant, is_closed)
        self._exchange.put(f"{self.run}/board", messages.encode(board))
        self.board, self.moved_at = board, time.monotonic()

    def _enter(self, run: int, is_in_a_hurry: Callable[[], bool] = bool) -> bool:
        """A run is alive if its board moves. No clock can tell, as none is shared."""
        first = self._read(run)
        if first and (first.is_closed or (first.watchers == 1 and self._is_dead_here(first))):
            return False
        began, patience = time.monotonic(), first.patience if first else LEAST_PATIENCE
        while time.monotonic() - began < 2 * (LEAST_PATIENCE if is_in_a_hurry() else patience):
            time.sleep(messages.period(first.watchers if first else 1) / 5)
            if (board := self._read(run)) and board != first:
                self.run, self.board, self._contested = run, None, 0
                self._take(board)
                return True
            if messages.latest_run(self._exchange) > run:
                break  # a watcher that began to wait earlier has found it dead
        return False

    def _take(self, board: Board) -> None:
        """The board was written before it was read, so each estimate of the offset is too low, and the largest best."""
        now = time.monotonic()
        held = self.offset - _DRIFT * (now - self.moved_at) if self.board else -math.inf
        self.offset = board.offset if board.clock == self.clock else max(held, board.now - now)
        self.board, self.moved_at, self.term = board, now, 0
        self.patience = max(self.patience, board.patience)

    def _is_dead_here(self, board: Board) -> bool:
        namespace, pid, start_ticks = board.process
        if (board.clock, namespace) != (self.clock, spool.place()[1]):
            return False
        status = spool.process_status(pid)
        return status is None or status.start_ticks != start_ticks or status.state in "ZX"

    def _read(self, run: int) -> Board | None:
        return messages.board(self._exchange, run)
