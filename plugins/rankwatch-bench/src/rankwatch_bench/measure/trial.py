"""One size of one sweep, on one rank: its buffers, its check and its times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from rankwatch import Group, Task
from rankwatch.backend import IN_PLACE, Request
from rankwatch_bench.collectives import WIDTHS
from rankwatch_bench.job.context import RankContext
from rankwatch_bench.job.requests import bind, bind_batch, lengths
from rankwatch_bench.measure.settings import BenchSettings, Sweep
from rankwatch_bench.measure.values import Values


class Sample(Struct, frozen=True):
    """One rank's times for one size. A rank that took no part has none."""

    seconds: Sequence[float] = ()
    wrong: int = 0
    is_bare: bool = False


def outline(sweep: Sweep, count: int, rank: int, device: str) -> list[Request]:
    """A member's calls in one iteration, without their buffers."""
    op, ranks = sweep.collective, sweep.ranks

    def request(op: str, count: int = count, peer: int = -1) -> Request:
        return Request(op, device * bool(count), sweep.dtype, count, None, None, sweep.reduce_op, sweep.root, peer)

    if op == "sendrecv":
        return [request("send", peer=(rank + 1) % ranks), request("recv", peer=(rank - 1) % ranks)]
    if op == "send":  # there and back, between the two halves of the group
        half = ranks // 2
        peer, order = (rank + half, ("send", "recv")) if rank < half else (rank - half, ("recv", "send"))
        return [request(way, peer=peer) for way in order if rank < 2 * half]
    return [request(op, count * ranks if op in ("all_gather", "reduce_scatter", "all_to_all") else count)]


def memory(sweep: Sweep, rank: int) -> tuple[int, int]:
    """The bytes of a member's largest buffers, and of the copies that filling them, or the backend, may make."""
    calls = outline(sweep, sweep.counts[-1], rank, "")
    sizes = [(n or 0) * WIDTHS.get(sweep.dtype, 0) for call in calls for n in lengths(call, rank, sweep.ranks)]
    return sum(sizes), max(sizes, default=0) * (4 if sweep.dtype == "bfloat16" else 2)


class Trial:
    """One rank's buffers and calls for one size of a sweep."""

    def __init__(self, context: RankContext, group: Group, sweep: Sweep, count: int) -> None:
        self._context, self._group, self._sweep = context, group, sweep
        self._values = Values(sweep.dtype, sweep.reduce_op, sweep.ranks)
        self.requests = outline(sweep, count, group.rank, context.device)
        for request in self.requests:
            input, output = lengths(request, group.rank, group.size)
            if request.op in IN_PLACE:
                request.input = request.output = self._filled(request.count)
            else:
                request.input = None if input is None else self._filled(input)
                request.output = None if output is None else context.allocate(output, sweep.dtype)

    def run(self, settings: BenchSettings) -> Sample:
        """Check and time the call. The check comes first, as repeating a call in place makes its values grow."""
        if not self.requests:
            self._context.barrier(self._group)
            return Sample()
        call, is_bare = self._call(settings.through_api)
        call()
        wrong = sum(map(self._wrong, self.requests)) if settings.check else 0
        self._context.barrier(self._group)
        for _ in range(settings.warmup):
            call()
        stamp = self._context.clock.stamp
        stamps = [stamp()]
        for _ in range(settings.iterations):
            call()
            stamps.append(stamp())
        ways = 2 if self._sweep.collective == "send" else 1
        return Sample([gap / ways for gap in self._context.clock.gaps(stamps)], wrong, is_bare)

    def _call(self, through_api: bool) -> tuple[Callable[[], object], bool]:
        waits = self._context.waits_on_host
        calls = bare = [] if through_api or waits else self._bare_calls()
        if not bare:
            group, requests = self._group, self.requests
            bound = (
                [bind_batch(group, requests, async_op=waits)]
                if self._sweep.collective == "sendrecv"
                else [bind(group, request, async_op=waits) for request in requests]
            )
            calls = [partial(_waited, call, group.timeout) if waits else call for call in bound]
        first, last = calls[0], calls[-1]
        return first if len(calls) == 1 else lambda: (first(), last()), bool(bare)

    def _bare_calls(self) -> list[Callable[[], object]]:
        group, collective = self._group, self._sweep.collective
        if collective == "send" and group.size % 2:  # a member sits out
            return []
        if collective == "sendrecv":
            found = [group.backend.bare_exchange(group.native, *self.requests)]
        else:
            found = [group.backend.bare_call(group.native, request) for request in self.requests]
        return list(filter(None, found)) if all(found) else []

    def _filled(self, count: int) -> object:
        values = self._values.array(self._group.rank, count)
        return self._group.backend.from_numpy(values, self._sweep.dtype, self._context.device)

    def _wrong(self, request: Request) -> int:
        if request.output is None:
            return 0
        output = self._group.backend.to_numpy(request.output)
        return self._values.wrong(request.op, self._group.rank, request.root, request.peer, output)


def _waited(call: Callable[[], Task | None], timeout: float) -> None:
    if task := call():
        task.wait(timeout)
