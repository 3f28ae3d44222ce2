"""Each request as a call of mpi4py."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy

from rankwatch.backend import Request

_OPS = {"sum": "SUM", "product": "PROD", "min": "MIN", "max": "MAX", "band": "BAND", "bor": "BOR", "bxor": "BXOR"}
_AS_INTEGERS = {"bool": "uint8", "float16": "int16"}
"""MPI's own types for them are optional, or have no min and max."""


def translate(mpi: Any, comm: Any, request: Request, even: bool = False) -> tuple[str, tuple[Any, ...]]:
    """The blocking method's name, and the arguments that the nonblocking one takes too.

    `even` says that no member passes splits: one that passes none must otherwise pair with one that does.
    """
    input, output, root, in_place = request.input, request.output, request.root, mpi.IN_PLACE
    op = getattr(mpi, _OPS[request.reduce_op]) if request.reduce_op else None
    if stand_in := _AS_INTEGERS.get(request.dtype):
        input, output = (array if array is None else array.view(stand_in) for array in (input, output))
    match request.op:
        case "all_reduce":
            return "Allreduce", (in_place, output, op)
        case "reduce":
            return "Reduce", (in_place, output, op, root) if root == comm.rank else (input, None, op, root)
        case "broadcast":
            return "Bcast", (output, root)
        case "all_gather":
            return "Allgather", (in_place if numpy.may_share_memory(input, output) else input, output)
        case "gather":
            return "Gather", (input, output, root)
        case "scatter":
            return "Scatter", (input, output, root)
        case "reduce_scatter":
            return "Reduce_scatter_block", (input, output, op)
        case "all_to_all" if even:
            return "Alltoall", (input, output)
        case "all_to_all":
            send, recv = request.splits(comm.rank, comm.size)
            return "Alltoallv", ([input, _counts(send)], [output, _counts(recv)])
        case "send":
            return "Send", (input, request.peer, request.tag)
        case "recv":
            return "Recv", (output, request.peer, request.tag)
        case _:
            return "Barrier", ()


def _counts(splits: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    return splits, list(itertools.accumulate(splits[:-1], initial=0))
