"""Paddle's TCP stores: the job's own, by which members meet, and one for each process group."""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import struct
import time
from functools import partial
from typing import Any

from rankwatch import CommError
from rankwatch.backend import Store, raised_by_signal_handler, uninterrupted
from rankwatch.backend.blocking import ControlChannel
from rankwatch_paddle import launch, private

_SIZE = "PADDLE_TRAINERS_NUM"
_RETRY = 0.05
_LONGEST_WAIT = 60.0


class JobStore(Store):
    """A client of the job's store. Its `get` blocks on a missing key, so a counter beside each says that it is set."""

    def __init__(self, timeout: float) -> None:
        address, _, port = launch.master().partition(":")
        self._connect = partial(_join, address, int(port), timeout)
        self._client = self._connect()

    def set(self, key: str, value: bytes) -> None:
        self._request("set", key, value)
        self._request("add", f"{key}?", 1)

    def check(self, keys: list[str]) -> bool:
        return all(self._request("add", f"{key}?", 0) for key in keys)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self._request("get", key) for key in keys]

    def _request(self, method: str, key: str, *args: object) -> Any:
        """A client whose read a signal cuts short would take that answer for the next, so a new one asks again."""
        while True:
            client, self._client = self._client or self._connect(), None
            try:
                answer = getattr(client, method)(f"rankwatch/{key}", *args)
            except ValueError as error:
                if raised_by_signal_handler(error):
                    raise
                if os.strerror(errno.EINTR) in str(error):
                    continue
                self._client = client  # it fails at once, where a new one would wait for the host
                raise
            self._client = client
            return answer


def host_job_store() -> None:
    """Host the job's store as `init_parallel_env` would, which then finds it; but without waiting for every rank."""
    size, os.environ[_SIZE] = os.environ[_SIZE], "1"
    try:
        uninterrupted(private.core.create_or_get_global_tcp_store)
    finally:
        os.environ[_SIZE] = size


def open_own(channel: ControlChannel) -> Any:
    """A store for the channel's members alone: gloo's groups overwrite each other's keys in a shared one."""
    address = channel.addresses[channel.members[0]][0]
    store, port = host(address) if channel.position == 0 else (None, 0)
    port = channel.exchange(port, _LONGEST_WAIT)[0]
    return store or _join(address, port, _LONGEST_WAIT)


def host(address: str) -> tuple[Any, int]:
    """A new store and its port. Paddle aborts the process if the port is taken, so it is held until Paddle has it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        return _open(address, port, hosts=True), port


def _join(address: str, port: int, timeout: float) -> Any:
    """Paddle's own client would try for ever."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((address, port), timeout).close()
        except OSError as error:
            if raised_by_signal_handler(error):
                raise
            if time.monotonic() > deadline:
                raise CommError(f"no store answers at {address}:{port} ({error})") from error
            time.sleep(_RETRY)
        else:
            return _open(address, port, hosts=False)


def _open(address: str, port: int, *, hosts: bool) -> Any:
    store = uninterrupted(private.core.TCPStore, address, port, hosts, 0)
    _switch_off_nagle(port)
    return store


def _switch_off_nagle(port: int) -> None:
    """The client writes each request in pieces, and so waits 44 ms for every answer. It does not show its socket."""
    libc, peer, on = ctypes.CDLL(None), ctypes.create_string_buffer(128), ctypes.c_int(1)
    wanted = struct.pack("=H", socket.AF_INET) + struct.pack("!H", port)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if not libc.getpeername(descriptor, peer, ctypes.byref(ctypes.c_uint(len(peer)))) and peer.raw[:4] == wanted:
            libc.setsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_NODELAY, ctypes.byref(on), 4)
