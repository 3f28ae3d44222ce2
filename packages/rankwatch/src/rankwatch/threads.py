"""Locks and threads for code in a rank. A signal handler may raise at any point in them, and leaves no lock held."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

from rankwatch.interrupts import raised_by_signal_handler

P = ParamSpec("P")
T = TypeVar("T")

CHORE_PREFIX = "rankwatch: "
"""Starts the name of each thread that never issues a call."""


class StartLocks:
    """One lock for a group's collectives, and one for the messages with each peer. A batch excludes them all.

    On NCCL the first message with a peer blocks until that peer comes, so under a single lock a ring would deadlock.
    """

    def __init__(self) -> None:
        self.collectives = threading.RLock()
        self._peers: dict[Hashable, threading.RLock] = {}
        self._batching: int | None = None
        """The thread that is starting a batch. NCCL would put another thread's call into that batch."""

    def message(self, peer: Hashable, start: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `start` under the lock of the messages with a peer."""
        lock = self._peers.get(peer) or self._peers.setdefault(peer, threading.RLock())
        while True:
            with lock:
                if self._batching is None or self._batching == threading.get_ident():
                    return start(*args, **kwargs)
            with self.collectives:
                pass  # the batch has been started

    def batch(self, start: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `start` while no other call is being started."""
        with self.collectives:
            try:
                self._batching = threading.get_ident()
                for lock in self._peers.copy().values():
                    with lock:
                        pass  # the message has been started
                return start(*args, **kwargs)
            finally:
                self._batching = None

    def wait_until_free(self, timeout: float) -> bool:
        """Wait for the calls that are being started now, each for up to `timeout` seconds."""
        for lock in (self.collectives, *self._peers.copy().values()):
            held: list[bool] = []
            try:
                if not acquire(lock, timeout, held):
                    return False
            finally:
                if held:
                    lock.release()
        return True


class Latch:
    """An event that is set once, and that one thread at a time waits for.

    If a signal handler raises in them, `Thread.join` takes a live thread for ended, and `Event.wait` can raise another
    error in place of the handler's.
    """

    __slots__ = ("_claimed", "_is_set", "_unset")

    def __init__(self) -> None:
        self._is_set = False
        self._claimed = threading.Lock()
        self._unset = threading.Lock()
        self._unset.acquire()

    def claim(self) -> bool:
        """True for the first caller only, who is then the one to set it."""
        return self._claimed.acquire(False)

    def set(self) -> None:
        """End the wait, now and in future."""
        self._is_set = True
        self._unset.release()

    def wait(self, timeout: float) -> bool:
        """Wait until it is set, or return False."""
        return self._is_set or self._unset.acquire(True, timeout)


def start_chore(target: Callable[[], object], name: str) -> threading.Thread:
    """Start a thread that never issues a call, and so never stands in the way of proving a deadlock."""
    thread = threading.Thread(target=target, name=CHORE_PREFIX + name, daemon=True)
    thread.start()
    return thread


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """`start_chore` on the job's thread. If a signal handler raises in it, the new thread may or may not run."""
    try:
        return start_chore(target, name)
    except (RuntimeError, KeyError) as error:  # `Thread.start` raises these while it cleans up after the handler
        cause = error.__context__
        if cause is None or raised_by_signal_handler(error) or not raised_by_signal_handler(cause):
            raise
    raise cause


def acquire(lock: threading.RLock, timeout: float, held: list[bool]) -> bool:
    """Acquire a lock with a timeout, and append to `held` on success. Call it inside the `try` that releases the lock.

    A signal handler can raise as soon as a call returns, before its result is stored. Here C code stores it.
    """
    held.extend(filter(None, map(lock.acquire, (True,), (timeout,))))
    return bool(held)
