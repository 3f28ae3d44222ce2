"""Each op on Paddle's gloo. It works on numpy's views of the tensors, which no autocast or default device reaches."""

from __future__ import annotations

import ctypes
import itertools
from math import prod
from typing import Any

import numpy
import paddle

from rankwatch.backend import Request
from rankwatch.backend.blocking import ControlChannel
from rankwatch_paddle import private

_VIEWED_AS = {"bool": "uint8", "bfloat16": "uint16", "complex64": "float32", "complex128": "float64"}
_REDUCED_AS = {"float16": "float32", "bfloat16": "float32", "int16": "int32"}
"""gloo's results for float16 are wrong, Paddle cuts off bfloat16's instead of rounding, and int16 ends the process."""


def run(group: Any, channel: ControlChannel, request: Request) -> None:
    """Run a request on a process group. The members have met already, which is all that a call with no data needs."""
    op, root, size = request.op, request.root, len(channel.members)
    input, output = _bytes(request.input), _bytes(request.output)
    if op == "all_to_all":
        _all_to_all(group, channel, request, input, output)
    elif not request.count:
        return
    elif request.reduce_op:
        _reduce(group, channel, request, input, output)
    elif op in ("send", "recv"):
        _call(group, op, input if op == "send" else output, 1 - channel.position)
    elif op == "broadcast":
        _call(group, "broadcast", output, root)
    elif op == "all_gather":
        _call(group, "all_gather_into_tensor", output, input)
    elif op == "scatter":
        _call(group, "scatter_tensor", output, output if input is None else input, root)
    else:
        parts = [input.copy()] * size if output is None else numpy.split(output, size)
        _call(group, "gather", input, list(map(paddle.from_dlpack, parts)), root)


def _call(group: Any, method: str, *args: Any) -> None:
    tensors = (paddle.from_dlpack(arg) if isinstance(arg, numpy.ndarray) else arg for arg in args)
    private.unrecorded(private.core.ProcessGroup, method)(group, *tensors, True)


def _reduce(group: Any, channel: ControlChannel, request: Request, input: Any, output: Any) -> None:
    dtype, op, rank, size = request.dtype, request.op, channel.position, len(channel.members)
    input, output = (array.view(_VIEWED_AS.get(dtype, dtype)) for array in (input, output))
    keeps_result = op != "reduce" or request.root == rank
    if dtype in _REDUCED_AS:
        values = _widen(input, dtype)
    else:  # gloo leaves partial results in what it is given
        values = input if keeps_result and op != "reduce_scatter" else input.copy()
    how = getattr(private.core.ReduceOp, "SUM" if request.reduce_op == "avg" else request.reduce_op.upper())
    _call(group, *(("reduce", values, request.root) if op == "reduce" else ("all_reduce", values)), how)
    if keeps_result:
        result = numpy.split(values, size)[rank] if op == "reduce_scatter" else values
        if request.reduce_op == "avg":
            result /= size
        if values is not input:
            with numpy.errstate(over="ignore"):
                output[:] = _to_bfloat16(result) if dtype == "bfloat16" else result


def _all_to_all(group: Any, channel: ControlChannel, request: Request, input: Any, output: Any) -> None:
    """A scatter from each member, whose parts must be equal: shorter ones are padded."""
    rank, size, width = channel.position, len(channel.members), request.input.element_size()
    send, recv = ([n * width for n in splits] for splits in request.splits(rank, size))
    fits = channel.exchange(send) == recv
    longest = channel.exchange(max(send) if fits else -1)
    if -1 in longest:
        raise ValueError(f"rank {channel.members[longest.index(-1)]} expects other splits than it is sent")
    whole = input
    if len(set(send)) > 1:
        whole = numpy.zeros((size, max(send)), "uint8")
        for row, part in zip(whole, _split(input, send), strict=True):
            row[: len(part)] = part
    for root, (part, length) in enumerate(zip(_split(output, recv), longest, strict=True)):
        if length:
            padded = part if len(part) == length else numpy.empty(length, "uint8")
            _call(group, "scatter_tensor", padded, whole.reshape(-1) if root == rank else padded, root)
            if padded is not part:
                part[:] = padded[: len(part)]


def _bytes(tensor: Any) -> Any:
    if tensor is None:
        return None
    size = prod(tensor.shape) * tensor.element_size()
    return numpy.frombuffer((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else bytearray(), "uint8")


def _split(array: Any, lengths: list[int]) -> list[Any]:
    return numpy.split(array, list(itertools.accumulate(lengths[:-1])))


def _widen(values: Any, dtype: str) -> Any:
    return (values.astype("uint32") << 16).view("float32") if dtype == "bfloat16" else values.astype(_REDUCED_AS[dtype])


def _to_bfloat16(values: Any) -> Any:
    """To the nearest, and to the even one on a tie."""
    bits = values.view("uint32")
    return numpy.where(numpy.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
