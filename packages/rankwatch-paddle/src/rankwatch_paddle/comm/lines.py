"""Plain sockets among members, on which they wait for each other.

A call on Paddle's gloo blocks, cannot be ended, and breaks its group after 30 s. So none is entered before every member
has said here that it is ready. Only numbers travel this way, and no tensors.
"""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence

from rankwatch import CommError
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.threads import start_thread

Address = tuple[str, int]

_HELLO = struct.Struct("!32siii")
"""The group's key, the line's two labels, and the caller's rank."""
_NUMBER = struct.Struct("!q")
_PATIENCE = 10.0


class Switchboard:
    """Takes this process's incoming calls. Only a member knows a group's key."""

    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        self.address: Address = self._listener.getsockname()
        self.changed = threading.Condition()
        self.callers: dict[str, dict[tuple[int, ...], socket.socket]] = {}
        self._thread = start_thread(self._accept, "switchboard")

    def expect(self, key: str) -> None:
        self.callers[key] = {}

    def forget(self, key: str) -> None:
        with self.changed:
            for caller in self.callers.pop(key, {}).values():
                caller.close()
            self.changed.notify_all()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join(_PATIENCE)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                with contextlib.suppress(OSError, KeyError), contextlib.ExitStack() as refuse:
                    refuse.callback(caller.close)
                    caller.settimeout(_PATIENCE)
                    key, *who = _HELLO.unpack(_read(caller, _HELLO.size))
                    with self.changed:
                        self.callers[key.decode("latin-1")][tuple(who)] = caller
                        self.changed.notify_all()
                    refuse.pop_all()


class Line:
    """One thread uses it, and any may hang up. `addresses` holds its members, by global rank."""

    def __init__(
        self, board: Switchboard, key: str, labels: tuple[int, int], addresses: Mapping[int, Address], rank: int
    ) -> None:
        self.members = tuple(sorted(addresses))
        self.position = self.members.index(rank)
        self.addresses = addresses
        self._board = board
        self._key = key
        self._labels = labels
        self._rank = rank
        self._sockets: dict[int, socket.socket] = {}
        self._hung_up = False

    def open(self, timeout: float | None) -> None:
        """Each member calls those before it."""
        for peer in self.members:
            if peer < self._rank:
                with self._errors(peer):
                    self._keep(peer, socket.create_connection(self.addresses[peer], _PATIENCE))
                    self._sockets[peer].sendall(_HELLO.pack(self._key.encode(), *self._labels, self._rank))
            elif peer > self._rank:
                self._answer(peer, timeout)

    def exchange(self, numbers: int | Sequence[int], timeout: float | None = None) -> list[int]:
        """Tell each member a number, and return theirs."""
        told = [numbers] * len(self.members) if isinstance(numbers, int) else list(numbers)
        others = [(place, peer) for place, peer in enumerate(self.members) if peer != self._rank]
        for place, peer in others:
            with self._errors(peer):
                self._sockets[peer].sendall(_NUMBER.pack(told[place]))
        for place, peer in others:
            with self._errors(peer):
                self._sockets[peer].settimeout(timeout)
                (told[place],) = _NUMBER.unpack(_read(self._sockets[peer], _NUMBER.size))
        return told

    def hang_up(self) -> None:
        """Ends this rank's wait, and its peers'."""
        with self._board.changed:
            self._hung_up = True
            for one in self._sockets.values():
                try:
                    one.shutdown(socket.SHUT_RDWR)
                except OSError as error:
                    if raised_by_signal_handler(error):
                        raise
            self._board.changed.notify_all()

    def close(self) -> None:
        self.hang_up()
        for one in self._sockets.values():
            one.close()

    def _answer(self, peer: int, timeout: float | None) -> None:
        board, who = self._board, (*self._labels, peer)
        with board.changed, self._errors(peer):
            board.changed.wait_for(lambda: self._hung_up or who in board.callers[self._key], timeout)
            self._keep(peer, board.callers[self._key].pop(who))

    def _keep(self, peer: int, one: socket.socket) -> None:
        one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._board.changed:
            self._sockets[peer] = one
            if self._hung_up:
                raise ConnectionAbortedError

    @contextlib.contextmanager
    def _errors(self, peer: int) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError) as error:
            if raised_by_signal_handler(error):
                raise
            raise CommError(f"rank {peer} has ended, left the group or cannot be reached") from error


def _read(source: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := source.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data
