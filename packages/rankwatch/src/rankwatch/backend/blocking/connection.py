"""A connected group whose calls run on worker threads."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping

from rankwatch.backend.blocking.control import Address, ControlChannel, ControlServer
from rankwatch.backend.blocking.pool import Pool
from rankwatch.backend.blocking.worker import BlockingCall, Worker
from rankwatch.backend.interface import Backend, Connection, Declaration, Request, Work
from rankwatch.errors import CommError, GroupClosed

_COLLECTIVES = (-1, -1)
"""The route of the collectives. A message's is its sender and its receiver."""
_RETRY = 0.002


class BlockingConnection(Connection):
    """Runs each request with `call`, on a thread and on a native group from `pool`.

    The library pairs calls by how many each member has made on the native group. So the collectives have one worker
    and native group, and the messages from one rank to another have their own, in which the peer is the other member.
    """

    def __init__(
        self, backend: Backend, server: ControlServer, group: Declaration, pool: Pool, call: BlockingCall
    ) -> None:
        self.group = group
        self.is_aborted = False
        self._server = server
        self._pool = pool
        self._call = call
        self._rank = group.members[group.rank]
        self._lock = threading.Lock()
        with contextlib.ExitStack() as undo:
            server.expect(group.key)
            undo.callback(server.forget, group.key)
            self._addresses = self._exchange_addresses(backend)
            self.control = ControlChannel(server, group.key, _COLLECTIVES, self._addresses, self._rank)
            """The channel among all members. It is the worker's from the first call on."""
            undo.callback(self.control.close)
            self.control.open(group.timeout)
            self._workers = {_COLLECTIVES: Worker(self.control, pool, call)}
            undo.pop_all()

    def run(self, request: Request) -> Work:
        route = _COLLECTIVES
        if request.peer >= 0:
            peer = self.group.members[request.peer]
            route = (self._rank, peer) if request.op == "send" else (peer, self._rank)
        with self._lock:
            if self.is_aborted:
                raise GroupClosed(f"group {self.group.name} was aborted")
            if route not in self._workers:
                addresses = {rank: self._addresses[rank] for rank in route}
                channel = ControlChannel(self._server, self.group.key, route, addresses, self._rank)
                self._workers[route] = Worker(channel, self._pool, self._call)
            return self._workers[route].run(request)

    def abort(self) -> None:
        with self._lock:
            self.is_aborted = True
        for worker in self._workers.values():
            worker.abort()

    def close(self) -> None:
        self.abort()
        for _, worker in sorted(self._workers.items(), reverse=True):  # in one order, so that members' pools agree
            worker.close()
        self._server.forget(self.group.key)

    def _exchange_addresses(self, backend: Backend) -> dict[int, Address]:
        """All of them now: the rank that hosts the notices may be gone by the time of a first message."""
        group, own = self.group, self._server.address
        peers, deadline = [member for member in group.members if member != self._rank], time.monotonic() + group.timeout
        found: Mapping[int, bytes] = {}
        if peers:
            backend.post(group.key, "{} {}".format(*own).encode(), peers)
        while peers and len(found := backend.notices(group.key, peers)) < len(peers):
            if time.monotonic() > deadline:
                raise CommError(f"cannot connect: a member of group {group.name} arrived, and then fell silent")
            time.sleep(_RETRY)
        words = {rank: notice.decode().split() for rank, notice in found.items()}
        return {self._rank: own, **{rank: (host, int(port)) for rank, (host, port) in words.items()}}
