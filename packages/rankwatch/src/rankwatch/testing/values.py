"""Each op against numpy, with every dtype and reduce op."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy

from rankwatch.backend import COMPLEX, DTYPES, REDUCE_OPS, REDUCING
from rankwatch.comm.group import Group, Recv, Send
from rankwatch.comm.handle import Task
from rankwatch.errors import Unsupported
from rankwatch.testing.context import CheckContext

_UFUNCS: dict[str, Any] = {
    "sum": numpy.add,
    "avg": numpy.add,
    "product": numpy.multiply,
    "min": numpy.minimum,
    "max": numpy.maximum,
    "band": numpy.bitwise_and,
    "bor": numpy.bitwise_or,
    "bxor": numpy.bitwise_xor,
}
_SHAPES = ((2, 3), (0, 3), (1,), (70_001,))
"""The first is tried with everything. The last is past the sizes that transports send eagerly."""
_PRECISION = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-6, "complex64": 1e-6}


@dataclass
class CheckedCall:
    """One call on one rank, and what each of its tensors must hold afterwards."""

    group: Group
    device: str
    op: str
    dtype: str = ""
    reduce_op: str = ""
    shape: tuple[int, ...] = _SHAPES[0]
    uneven: bool = False
    tag: int = 0
    seed: int = 0
    """Gives calls that are otherwise equal different values."""
    _expected: list[tuple[str, Any, Any]] = field(default_factory=list, init=False)

    def __str__(self) -> str:
        data = f"{self.dtype}{list(self.shape)}" if self.dtype else ""
        words = (self.op, self.reduce_op, data, "with splits" * self.uneven, f"tag {self.tag}" * (self.tag > 0))
        return " ".join(filter(None, words))

    def prepare(self) -> Callable[..., Task | None]:
        """Make the tensors, and return the call."""
        group, op, rank, size = self.group, self.op, self.group.rank, self.group.size
        root, everyone = size - 1, range(size)
        if op == "barrier":
            return group.barrier
        if op in ("all_reduce", "reduce"):
            result = self._combined([self._values(member) for member in everyone])
            tensor = self._tensor("tensor", self._values(rank), result if op == "all_reduce" or rank == root else None)
            return functools.partial(getattr(group, op), tensor, *[root] * (op == "reduce"), self.reduce_op)
        if op == "broadcast":
            return functools.partial(
                group.broadcast, self._tensor("tensor", self._values(rank), self._values(root)), root
            )
        if op in ("all_gather", "gather"):
            whole = numpy.stack([self._values(member) for member in everyone])
            output = self._output(whole) if op == "all_gather" or rank == root else None
            return functools.partial(getattr(group, op), output, self._input(rank), *[root] * (op == "gather"))
        if op == "scatter":
            input = self._joined([self._values(member) for member in everyone]) if rank == root else None
            return functools.partial(group.scatter, self._output(self._values(rank)), input, root)
        if op == "reduce_scatter":
            output = self._output(self._combined([self._values(member, rank) for member in everyone]))
            input = self._joined([self._values(rank, member) for member in everyone])
            return functools.partial(group.reduce_scatter, output, input, self.reduce_op)
        if op == "all_to_all":
            sent, received = [self._part(rank, to) for to in everyone], [self._part(by, rank) for by in everyone]
            splits = [list(map(len, parts)) if self.uneven else None for parts in (received, sent)]
            output = self._output(numpy.concatenate(received))
            return functools.partial(group.all_to_all, output, self._joined(sent), *splits)
        if op == "batch":
            before, after = (rank - 1) % size, (rank + 1) % size
            messages: list[Send | Recv] = [
                Recv(self._output(self._values(before)), before, self.tag),
                Send(self._input(rank), after, self.tag),
            ]
            return functools.partial(group.batch, messages)
        return self.message(root, 0) if rank in (root, 0) else lambda **_: None

    def message(self, sender: int, receiver: int) -> Callable[..., Task | None]:
        """As `prepare`, for this rank's end of one message."""
        if self.group.rank == sender:
            return functools.partial(self.group.send, self._input(sender), receiver, self.tag)
        return functools.partial(self.group.recv, self._output(self._values(sender)), sender, self.tag)

    def errors(self) -> list[str]:
        """A line for each tensor that does not hold what it must."""
        found = []
        for name, tensor, expected in self._expected:
            actual = numpy.asarray(self.group.backend.to_numpy(tensor))
            if self.reduce_op == "avg":
                tolerance = _PRECISION.get(self.dtype, 1e-13)
                right = actual.shape == expected.shape and numpy.allclose(actual, expected, tolerance, 4 * tolerance)
            else:
                right = numpy.array_equal(actual, expected)
            if not right:
                shown = (array.ravel()[:8].tolist() for array in (actual, expected))
                found.append("{}: the {} holds {}, and numpy gives {}".format(self, name, *shown))
        return found

    def _values(self, *whose: int) -> Any:
        """Any rank can make another's. They are small, so that every dtype holds their sums and products exactly."""
        random = numpy.random.default_rng([zlib.crc32(str(self).encode()) + self.seed, *whose])
        values = random.integers(1, 4 if self.group.size < 5 else 2, self.shape)
        if self.dtype == "bool":
            return values > 1
        if not self.dtype.startswith("u"):
            values = values * random.choice([-1, 1], self.shape)
        if self.dtype in COMPLEX:
            return values + 1j * random.integers(-1, 2, self.shape)
        if self.reduce_op != "product":  # bits that a narrower type would lose
            return values + {"int64": 2**55, "int32": 2**26, "float64": 2.0**-30}.get(self.dtype, 0)
        return values

    def _part(self, sender: int, receiver: int) -> Any:
        values = self._values(sender, receiver)
        return numpy.concatenate([values[:0], *[values] * ((2 * sender + receiver) % 3)]) if self.uneven else values

    def _combined(self, parts: list[Any]) -> Any:
        if self.group.support[self.device].lack(self.op, self.dtype, self.reduce_op):
            return parts[0]  # the call is to be refused, and numpy may have no such op either
        result = functools.reduce(_UFUNCS[self.reduce_op], parts)
        return result / len(parts) if self.reduce_op == "avg" else result

    def _tensor(self, name: str, values: Any, expected: Any = None) -> Any:
        tensor = self.group.backend.from_numpy(values, self.dtype, self.device)
        self._expected.append((name, tensor, values if expected is None else expected))
        return tensor

    def _input(self, rank: int) -> Any:
        return self._tensor("input", self._values(rank))

    def _joined(self, parts: list[Any]) -> Any:
        return self._tensor("input", numpy.concatenate(parts))

    def _output(self, expected: Any) -> Any:
        return self._tensor("output", numpy.zeros_like(expected), expected)


def claimed_dtypes(context: CheckContext) -> list[str]:
    """The backend's dtypes, float32 first."""
    return [dtype for dtype in ("float32", *DTYPES) if dtype in context.support.dtypes]


def waiting_calls(context: CheckContext, group: Group) -> list[CheckedCall]:
    """Calls that rank 0 cannot finish alone: a collective, and a receive if there is one."""
    support, found = context.support, []
    for ops in (("all_reduce", "all_gather", "all_to_all", "broadcast", "barrier"), ("reduce_scatter",), ("recv",)):
        kinds = (
            (op, "" if op == "barrier" else dtype, reduce_op)
            for op in ops
            for dtype in claimed_dtypes(context)
            for reduce_op in (support.reductions if "reduce" in op else ("",))
        )
        found += [CheckedCall(group, context.device, *kind) for kind in kinds if not support.lack(*kind)][:1]
    return found


def exercise(context: CheckContext, group: Group) -> Group:
    """Make a few calls, and check their results."""
    checked_calls = waiting_calls(context, group)
    if checked_calls[0].op == "recv":
        group.connect()  # a message does not involve every member
    for checked in checked_calls:
        checked.prepare()()
        context.failures += checked.errors()
    return group


def started(call: Callable[..., Task | None]) -> Task:
    """Make a call asynchronously, and return its task."""
    task = call(async_op=True)
    assert task is not None
    return task


def check_op(op: str, context: CheckContext) -> None:
    """Run an op with all that the backend claims, and require it to refuse the rest."""
    group, untouched = context.group(), context.group("untouched")
    kinds = [
        (dtype, reduce_op)
        for dtype in (("",) if op == "barrier" else DTYPES)
        for reduce_op in (REDUCE_OPS if op in REDUCING else ("",))
    ]
    needed = {"send": ("send", "recv"), "recv": ("send", "recv"), "batch": ("batch", "send", "recv")}.get(op, (op,))
    claimed = [kind for kind in kinds if not any(context.support.lack(one, *kind) for one in needed)]
    checked_calls = [CheckedCall(group, context.device, op, *kind) for kind in claimed]
    refused = [CheckedCall(untouched, context.device, op, *kind) for kind in kinds if context.support.lack(op, *kind)]
    if claimed and op != "barrier":
        kind = next((kind for kind in claimed if kind[0] == "float32"), claimed[0])
        checked_calls += (CheckedCall(group, context.device, op, *kind, shape) for shape in _SHAPES[1:])
        if "send" in needed:
            able = context.support.tags
            (checked_calls if able else refused).append(
                CheckedCall(group if able else untouched, context.device, op, *kind, tag=7)
            )
    if op == "all_to_all":
        checked_calls += [
            CheckedCall(group, context.device, op, checked.dtype, "", checked.shape, uneven=True)
            for checked in checked_calls
        ]
    if checked_calls:
        # A message does not involve every member.
        group.connect(context.device if context.device in group.backend.connects_whole_group else None)
    for checked in checked_calls:
        _run(context, checked)
    for checked in refused:
        if op not in ("send", "recv") or group.rank == (group.size - 1 if op == "send" else 0):
            with context.raises(Unsupported, f"{checked}, which is not claimed,"):
                checked.prepare()()
    context.require(not untouched.connected, f"an unsupported {op} connected its group")


def _run(context: CheckContext, checked: CheckedCall) -> None:
    for async_op in (False, True):
        checked._expected.clear()
        try:
            if task := checked.prepare()(async_op=async_op):
                task.wait()
        except Exception as error:
            raise RuntimeError(f"{checked} raised, with async_op={async_op}") from error
        context.failures += (f"{error} (async_op={async_op})" for error in checked.errors())
