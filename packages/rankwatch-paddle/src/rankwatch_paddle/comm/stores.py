"""Paddle's TCP stores: the job's own, by which members meet, and one for each process group."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import time
from collections.abc import Iterator
from typing import Any

from rankwatch import CommError
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch_paddle import private

_SIZE = "PADDLE_TRAINERS_NUM"
_RETRY = 0.05


def host_the_jobs() -> None:
    """As `init_parallel_env` would, which then finds it there; but without waiting for every rank."""
    size, os.environ[_SIZE] = os.environ[_SIZE], "1"
    try:
        private.core.create_or_get_global_tcp_store()
    finally:
        os.environ[_SIZE] = size


def host(address: str) -> tuple[Any, int]:
    """Paddle aborts the process if the port is taken, so it is held until Paddle has it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        return _open(address, port, hosts=True), port


def join(address: str, port: int, timeout: float) -> Any:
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


@contextlib.contextmanager
def errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if raised_by_signal_handler(error):
            raise
        raise CommError(f"cannot connect: {error} Rank 0 hosts the store, and must be running.") from error


def _open(address: str, port: int, *, hosts: bool) -> Any:
    store = private.core.TCPStore(address, port, hosts, 0)
    _switch_off_nagle(port)
    return store


def _switch_off_nagle(port: int) -> None:
    """The client writes each request in pieces, and so waits 44 ms for every answer. It does not show its socket."""
    libc, peer, on = ctypes.CDLL(None), ctypes.create_string_buffer(128), ctypes.c_int(1)
    wanted = struct.pack("=H", socket.AF_INET) + struct.pack("!H", port)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if not libc.getpeername(descriptor, peer, ctypes.byref(ctypes.c_uint(len(peer)))) and peer.raw[:4] == wanted:
            libc.setsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_NODELAY, ctypes.byref(on), 4)
