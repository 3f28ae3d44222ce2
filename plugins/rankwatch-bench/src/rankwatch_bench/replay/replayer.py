"""One rank's calls on a backend, with the time that each takes to issue and to wait for."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rankwatch import Group, Task
from rankwatch.backend import IN_PLACE, Request
from rankwatch_bench.collectives import WIDTHS
from rankwatch_bench.job.context import RankContext
from rankwatch_bench.job.requests import bind, bind_batch, lengths
from rankwatch_bench.replay.trace import MESSAGES, WORLD, Trace, TracedCall, TracedGroup

Shape = tuple[int, str]
"""Elements and dtype."""

_MOST_KEPT = 2 << 30


class _Step(NamedTuple):
    """Calls that are issued as one, and the step before which they are waited for."""

    first: int
    stop: int
    due: int


class Replayer:
    """Makes one rank's calls. It refuses a trace that will not fit in memory."""

    def __init__(self, context: RankContext, trace: Trace) -> None:
        self._context, self._calls = context, trace.calls
        self._is_batched = context.device != "cpu" and "batch" in context.support.ops
        self._shapes = functools.cache(self._find_shapes)
        self._groups: dict[TracedGroup | None, Group] = {}
        peak, largest = self._peak()
        if largest:
            context.check_memory(trace.name(largest), peak, self._bytes(largest))
        self._pool = _Pool(context, max(peak, min(context.free_bytes() // 2, _MOST_KEPT)))

    def connect(self, groups: Sequence[TracedGroup]) -> None:
        """Connect the groups. Every rank does so in one order, and before any call is timed."""
        context = self._context
        for number, traced in enumerate(groups):
            if context.rank in traced.members:
                is_world = traced.name == WORLD and len(traced.members) == context.size
                group = context.world if is_world else context.world.subgroup(traced.members, f"replay-{number}")
                context.connect(group)
                self._groups[traced] = group

    def run_pass(self) -> tuple[list[float], float]:
        """Make every call once. Return the seconds of each, and of the whole pass."""
        clock, waits_on_host = self._context.clock, self._context.waits_on_host
        pending: dict[int, list[tuple[_Step, Task | None, list[Request]]]] = defaultdict(list)
        timed: list[_Step] = []
        self._context.barrier(self._context.world)
        stamps = [clock.stamp()]

        def finish(due: int) -> None:
            for step, task, requests in pending.pop(due, ()):
                if task:
                    timed.append(step)
                    stamps.append(clock.stamp())
                    task.wait(self._context.world.timeout if waits_on_host else None)
                    stamps.append(clock.stamp())
                for call, request in zip(self._calls[step.first : step.stop], requests, strict=True):
                    self._pool.give(self._shapes(call), (request.input, request.output))

        for step in self._steps():
            calls = self._calls[step.first : step.stop]
            group, requests = self._groups[calls[0].group], list(map(self._request, calls))
            async_op = step.due > step.stop or waits_on_host
            if self._is_batched and calls[0].op in MESSAGES:
                issue = bind_batch(group, requests, async_op=async_op)
            else:
                issue = bind(group, requests[0], async_op=async_op)
            stamps.append(clock.stamp())
            task = issue()
            stamps.append(clock.stamp())
            timed.append(step)
            pending[step.due].append((step, task, requests))
            for due in range(step.first + 1, step.stop + 1):
                finish(due)
        gaps, seconds = clock.gaps(stamps), [0.0] * len(self._calls)
        for step, gap in zip(timed, gaps[1::2], strict=True):
            for index in range(step.first, step.stop):
                seconds[index] += gap / (step.stop - step.first)
        return seconds, sum(gaps)

    def _steps(self) -> Iterator[_Step]:
        """On a device, single messages would queue behind each other, so those with no wait between form a batch."""
        calls, first = self._calls, 0
        while first < len(calls):
            stop, dues = first + 1, [first + 1 + calls[first].wait]
            soonest = dues[0]
            while self._is_batched and stop < soonest and _may_share_a_batch(calls[first], calls[stop]):
                dues.append(stop + 1 + calls[stop].wait)
                stop, soonest = stop + 1, min(soonest, dues[-1])
            yield _Step(first, stop, max(dues))
            first = stop

    def _request(self, call: TracedCall) -> Request:
        input, output = self._pool.take(self._shapes(call))
        return _request(call, self._context.device, output if call.op in IN_PLACE else input, output)

    def _find_shapes(self, call: TracedCall) -> tuple[Shape | None, ...]:
        counts = lengths(_request(call), call.members.index(self._context.rank), len(call.members))
        return tuple(None if count is None else (count, call.dtype) for count in counts)

    def _bytes(self, call: TracedCall) -> int:
        return sum(map(_bytes, self._shapes(call)))

    def _peak(self) -> tuple[int, TracedCall | None]:
        """The most bytes that unfinished calls hold at once, and the largest call."""
        freed: dict[int, int] = defaultdict(int)
        held = peak = 0
        for step in self._steps():
            size = sum(map(self._bytes, self._calls[step.first : step.stop]))
            freed[step.due] += size
            peak = max(peak, held := held + size)
            held -= sum(freed.pop(due, 0) for due in range(step.first + 1, step.stop + 1))
        return peak, max(set(self._calls), key=self._bytes, default=None)


class _Pool:
    """Buffers are used again, as far as a budget allows. They hold zeros, which no reduce op makes slow."""

    def __init__(self, context: RankContext, budget: int) -> None:
        self._context, self._bytes_left = context, budget
        self._free: dict[Shape, list[Any]] = {}

    def take(self, shapes: Sequence[Shape | None]) -> list[Any]:
        return [shape and self._take(shape) for shape in shapes]

    def give(self, shapes: Sequence[Shape | None], buffers: Sequence[Any]) -> None:
        for shape, buffer in zip(shapes, buffers, strict=True):
            if shape:
                self._free.setdefault(shape, []).append(buffer)

    def _take(self, shape: Shape) -> Any:
        if self._free.get(shape):
            return self._free[shape].pop()
        self._bytes_left -= _bytes(shape)
        while self._bytes_left < 0 and self._free:
            dropped, buffers = self._free.popitem()
            self._bytes_left += _bytes(dropped) * len(buffers)
            buffers.clear()
        return self._context.allocate(*shape)


def _request(call: TracedCall, device: str = "", input: Any = None, output: Any = None) -> Request:
    arguments = (call.reduce_op, call.root, call.peer, call.tag, call.send_splits, call.recv_splits)
    return Request(call.op, device, call.dtype, call.count, input, output, *arguments)


def _may_share_a_batch(one: TracedCall, other: TracedCall) -> bool:
    return one.op in MESSAGES and other.op in MESSAGES and one.group == other.group


def _bytes(shape: Shape | None) -> int:
    return shape[0] * WIDTHS[shape[1]] if shape else 0
