"""Running requests on a communicator. Every call is MPI's nonblocking one, so that a wait can run out."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy

from rankwatch import CommAborted, CommError, InvalidArgument
from rankwatch.backend import Connection, Request, Work

_OPS = {"sum": "SUM", "product": "PROD", "min": "MIN", "max": "MAX", "band": "BAND", "bor": "BOR", "bxor": "BXOR"}
_AS_INTEGERS = {"bool": "uint8", "float16": "int16"}
"""MPI's own types for them are optional, or have no min and max."""

_abandoned: list[object] = []
"""MPI cannot take a collective back, and may write to its arrays for as long as the process lives."""


class MpiWork(Work):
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
    def __init__(self, mpi: Any, communicator: Any) -> None:
        self.native = communicator
        self._mpi = mpi
        self._rank = communicator.rank
        self._ops = {name: getattr(mpi, theirs) for name, theirs in _OPS.items()}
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
        _abandoned.extend(self._unfinished.copy())

    def close(self) -> None:
        if not self._mpi.Is_finalized() and not self._unfinished:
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
        input, output = request.input, request.output
        if stand_in := _AS_INTEGERS.get(request.dtype):
            input, output = (array if array is None else array.view(stand_in) for array in (input, output))
        try:
            work = MpiWork(self._mpi, self._issue(request, input, output), self._aborted, self._unfinished)
        except self._mpi.Exception as error:
            raise CommError(f"{request.op} failed: {error}") from error
        work.arrays = (input, output)
        return work

    def _issue(self, request: Request, input: Any, output: Any) -> Any:
        comm, in_place, root, op = self.native, self._mpi.IN_PLACE, request.root, self._ops.get(request.reduce_op)
        match request.op:
            case "all_reduce":
                return comm.Iallreduce(in_place, output, op)
            case "reduce":
                return comm.Ireduce(*((in_place, output) if root == self._rank else (input, None)), op, root)
            case "broadcast":
                return comm.Ibcast(output, root)
            case "all_gather":
                return comm.Iallgather(in_place if numpy.may_share_memory(input, output) else input, output)
            case "gather":
                return comm.Igather(input, output, root)
            case "scatter":
                return comm.Iscatter(input, output, root)
            case "reduce_scatter":
                return comm.Ireduce_scatter_block(input, output, op)
            case "all_to_all":
                # Always the one with splits: a member that passes none must pair with one that does.
                even = (request.count // comm.size,) * comm.size
                send, recv = request.send_splits or even, request.recv_splits or even
                return comm.Ialltoallv([input, _counts(send)], [output, _counts(recv)])
            case "send":
                return comm.Isend(input, request.peer, request.tag)
            case "recv":
                return comm.Irecv(output, request.peer, request.tag)
            case _:
                return comm.Ibarrier()


def _counts(splits: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    return splits, list(itertools.accumulate(splits[:-1], initial=0))
