"""Running requests on a communicator. Every call is MPI's nonblocking one, so that a wait can run out."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy

from rankwatch import CommAborted, CommError, InvalidArgument
from rankwatch.backend import Connection, Request, Work
from rankwatch_mpi import calls

_aborted_works: list[object] = []
"""MPI cannot take a collective back, and may write to its arrays for as long as the process lives."""


class MpiWork(Work):
    """A nonblocking call. It stays in `unfinished` until a poll shows its end."""

    __slots__ = ("_aborted", "_mpi", "_unfinished", "arrays", "request")

    def __init__(
        self, mpi: Any, request: Any, aborted: threading.Event, unfinished: set[MpiWork] | None = None
    ) -> None:
        self.request = request
        self.arrays: object = None
        self._mpi = mpi
        self._aborted = aborted
        self._unfinished = set() if unfinished is None else unfinished
        self._unfinished.add(self)

    def poll(self) -> bool:
        if self._aborted.is_set() or self._mpi.Is_finalized():
            raise CommAborted("the group was aborted, or MPI was finalized")
        try:
            done: bool = self.request.Test()
        except self._mpi.Exception as error:
            raise CommError(f"the call failed: {error}") from error
        if done:
            self._unfinished.discard(self)
        return done


class MpiConnection(Connection):
    """A communicator."""

    def __init__(self, mpi: Any, communicator: Any) -> None:
        self.native = communicator
        self._mpi = mpi
        self._rank = communicator.rank
        self._aborted = threading.Event()
        self._unfinished: set[MpiWork] = set()

    def run(self, request: Request) -> Work:
        self._check(request)
        return self._run(request)

    def run_batch(self, requests: Sequence[Request]) -> Sequence[Work]:
        for request in requests:
            self._check(request)
        return [self._run(request) for request in requests]

    def abort(self) -> None:
        self._aborted.set()
        _aborted_works.extend(self._unfinished.copy())

    def close(self) -> None:
        if self._unfinished:  # another thread may have started one since the abort
            self.abort()
        elif not self._mpi.Is_finalized():
            self.native.Free()

    def _check(self, request: Request) -> None:
        op, input, output = request.op, request.input, request.output
        only_read = request.root != self._rank if op == "reduce" else op == "broadcast" and request.root == self._rank
        if output is not None and not only_read and not output.flags.writeable:
            raise InvalidArgument(f"{op}: the array of shape {output.shape} is read-only")
        separate = input is not output and input is not None and output is not None
        if separate and numpy.may_share_memory(input, output) and not self._gathers_in_place(request):
            raise InvalidArgument(f"{op}: the input and the output overlap, which MPI forbids")

    def _gathers_in_place(self, request: Request) -> bool:
        start: int = request.output.ctypes.data + self._rank * request.input.nbytes
        return request.op == "all_gather" and request.input.ctypes.data == start

    def _run(self, request: Request) -> Work:
        name, arguments = calls.translate(self._mpi, self.native, request)
        try:
            started = getattr(self.native, f"I{name.lower()}")(*arguments)
        except self._mpi.Exception as error:
            raise CommError(f"{request.op} failed: {error}") from error
        work = MpiWork(self._mpi, started, self._aborted, self._unfinished)
        work.arrays = arguments
        return work
