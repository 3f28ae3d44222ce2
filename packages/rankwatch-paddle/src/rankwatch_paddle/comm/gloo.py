"""Each op on Paddle's gloo. It works on numpy's views of the tensors, which no autocast or default device reaches."""

from __future__ import annotations

import ctypes
import itertools
from math import prod
from typing import Any

import numpy
import paddle

from rankwatch.backend import Request
from rankwatch_paddle import private
from rankwatch_paddle.comm.lines import Line

_VIEWED_AS = {"bool": "uint8", "bfloat16": "uint16", "complex64": "float32", "complex128": "float64"}
_REDUCED_AS = {"float16": "float32", "bfloat16": "float32", "int16": "int32"}
"""gloo's results for float16 are wrong, Paddle cuts off bfloat16's instead of rounding, and int16 ends the process."""


class Gloo:
    def __init__(self, process_group: Any, line: Line) -> None:
        self._process_group = process_group
        self._line = line
        self._rank, self._size = line.position, len(line.members)

    def run(self, request: Request) -> None:
        """The members have met already, which is all that a barrier or an empty call needs."""
        op, root = request.op, request.root
        input, output = _bytes(request.input), _bytes(request.output)
        if op == "all_to_all":
            self._all_to_all(request, input, output)
        elif not request.count:
            return
        elif request.reduce_op:
            self._reduce(request, input, output)
        elif op in ("send", "recv"):
            self._call(op, input if op == "send" else output, 1 - self._rank)
        elif op == "broadcast":
            self._call("broadcast", output, root)
        elif op == "all_gather":
            self._call("all_gather_into_tensor", output, input)
        elif op == "scatter":
            self._call("scatter_tensor", output, output if input is None else input, root)
        else:
            parts = [input.copy()] * self._size if output is None else numpy.split(output, self._size)
            self._call("gather", input, list(map(paddle.from_dlpack, parts)), root)

    def _call(self, method: str, *args: Any) -> None:
        tensors = (paddle.from_dlpack(arg) if isinstance(arg, numpy.ndarray) else arg for arg in args)
        private.unrecorded(private.core.ProcessGroup, method)(self._process_group, *tensors, True)

    def _reduce(self, request: Request, input: Any, output: Any) -> None:
        dtype, op = request.dtype, request.op
        input, output = (array.view(_VIEWED_AS.get(dtype, dtype)) for array in (input, output))
        keeps_result = op != "reduce" or request.root == self._rank
        if dtype in _REDUCED_AS:
            values = _widen(input, dtype)
        else:  # gloo leaves partial results in what it is given
            values = input if keeps_result and op != "reduce_scatter" else input.copy()
        how = getattr(private.core.ReduceOp, "SUM" if request.reduce_op == "avg" else request.reduce_op.upper())
        self._call(*(("reduce", values, request.root) if op == "reduce" else ("all_reduce", values)), how)
        if keeps_result:
            result = numpy.split(values, self._size)[self._rank] if op == "reduce_scatter" else values
            if request.reduce_op == "avg":
                result /= self._size
            if values is not input:
                with numpy.errstate(over="ignore"):
                    output[:] = _to_bfloat16(result) if dtype == "bfloat16" else result

    def _all_to_all(self, request: Request, input: Any, output: Any) -> None:
        """A scatter from each member, whose parts must be equal: shorter ones are padded."""
        even = (request.count // self._size,) * self._size
        width = request.input.element_size()
        send, recv = ([n * width for n in splits or even] for splits in (request.send_splits, request.recv_splits))
        fits = self._line.exchange(send) == recv
        longest = self._line.exchange(max(send) if fits else -1)
        if -1 in longest:
            raise ValueError(f"rank {self._line.members[longest.index(-1)]} expects other splits than it is sent")
        whole = input
        if len(set(send)) > 1:
            whole = numpy.zeros((self._size, max(send)), "uint8")
            for row, part in zip(whole, _split(input, send), strict=True):
                row[: len(part)] = part
        for root, (part, length) in enumerate(zip(_split(output, recv), longest, strict=True)):
            if length:
                padded = part if len(part) == length else numpy.empty(length, "uint8")
                self._call("scatter_tensor", padded, whole.reshape(-1) if root == self._rank else padded, root)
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
