"""Plain sockets among a group's members, on which they wait for each other. They carry numbers, and no tensors."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
from collections.abc import Mapping, Sequence

from rankwatch.backend.failures import as_comm_error
from rankwatch.interrupts import ignoring
from rankwatch.threads import start_thread

Address = tuple[str, int]

_HELLO = struct.Struct("!32siii")
"""The group's key, the channel's route, and the rank that connects."""
_NUMBER = struct.Struct("!q")
_SOCKET_TIMEOUT = 10.0


class ControlServer:
    """Accepts the peers' connections for all of this process's channels. Only a member knows a group's key."""

    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), backlog=socket.SOMAXCONN)
        self.address: Address = self._listener.getsockname()
        self.changed = threading.Condition()
        self.incoming: dict[str, dict[tuple[int, ...], socket.socket]] = {}
        self._thread = start_thread(self._accept, "control server")

    def expect(self, key: str) -> None:
        """Accept connections for a group from now on."""
        self.incoming[key] = {}

    def forget(self, key: str) -> None:
        """Refuse a group's connections from now on, and close those that no channel has taken."""
        with self.changed:
            for client in self.incoming.pop(key, {}).values():
                client.close()
            self.changed.notify_all()

    def close(self) -> None:
        """Stop listening."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join(_SOCKET_TIMEOUT)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with contextlib.suppress(OSError, KeyError), contextlib.ExitStack() as refuse:
                    refuse.callback(client.close)
                    client.settimeout(_SOCKET_TIMEOUT)
                    key, *who = _HELLO.unpack(_read(client, _HELLO.size))
                    with self.changed:
                        self.incoming[key.decode("latin-1")][tuple(who)] = client
                        self.changed.notify_all()
                    refuse.pop_all()


class ControlChannel:
    """A socket to each of some members. One thread uses it, and any may shut it down.

    `addresses` holds the members by global rank, and `route` tells it from the group's other channels.
    """

    def __init__(
        self, server: ControlServer, key: str, route: tuple[int, int], addresses: Mapping[int, Address], rank: int
    ) -> None:
        self.members = tuple(sorted(addresses))
        self.position = self.members.index(rank)
        self.addresses = addresses
        self.is_open = False
        self._server = server
        self._key = key
        self._route = route
        self._rank = rank
        self._sockets: dict[int, socket.socket] = {}
        self._is_shut_down = False

    def open(self, timeout: float | None) -> None:
        """Connect to the members of lower rank, and wait for those of higher rank."""
        for peer in self.members:
            if peer < self._rank:
                with _errors(peer):
                    self._keep(peer, socket.create_connection(self.addresses[peer], _SOCKET_TIMEOUT))
                    self._sockets[peer].sendall(_HELLO.pack(self._key.encode(), *self._route, self._rank))
            elif peer > self._rank:
                self._take_incoming(peer, timeout)
        self.is_open = True

    def exchange(self, numbers: int | Sequence[int], timeout: float | None = None) -> list[int]:
        """Send one number to all members, or one to each, and return theirs in the order of their ranks."""
        told = [numbers] * len(self.members) if isinstance(numbers, int) else list(numbers)
        others = [(place, peer) for place, peer in enumerate(self.members) if peer != self._rank]
        for place, peer in others:
            with _errors(peer):
                self._sockets[peer].sendall(_NUMBER.pack(told[place]))
        for place, peer in others:
            with _errors(peer):
                self._sockets[peer].settimeout(timeout)
                (told[place],) = _NUMBER.unpack(_read(self._sockets[peer], _NUMBER.size))
        return told

    def shut_down(self) -> None:
        """End this rank's wait on the channel, and its peers'."""
        with self._server.changed:
            self._is_shut_down = True
            for one in self._sockets.values():
                with ignoring(OSError):
                    one.shutdown(socket.SHUT_RDWR)
            self._server.changed.notify_all()

    def close(self) -> None:
        """Shut it down and free its descriptors."""
        self.shut_down()
        for one in self._sockets.values():
            one.close()

    def _take_incoming(self, peer: int, timeout: float | None) -> None:
        server, who = self._server, (*self._route, peer)
        with server.changed, _errors(peer):
            server.changed.wait_for(lambda: self._is_shut_down or who in server.incoming[self._key], timeout)
            self._keep(peer, server.incoming[self._key].pop(who))

    def _keep(self, peer: int, one: socket.socket) -> None:
        one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._server.changed:
            self._sockets[peer] = one
            if self._is_shut_down:
                raise ConnectionAbortedError


def _errors(peer: int) -> contextlib.AbstractContextManager[None]:
    return as_comm_error(OSError, KeyError, message=f"rank {peer} has ended, left the group or cannot be reached")


def _read(source: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := source.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data
