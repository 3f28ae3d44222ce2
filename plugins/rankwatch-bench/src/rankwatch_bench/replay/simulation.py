"""Running all ranks' calls in a simulation, so that a bad trace gets a verdict and not a hang.

A call ends only once all of its ranks have made it, which every backend allows and some require.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch import ANY
from rankwatch_bench.replay import pairing
from rankwatch_bench.replay.trace import MESSAGES, Trace, TracedCall, TracedGroup


class TracedChannel(NamedTuple):
    """Calls that pair by order: a group's collectives, or the messages with one tag from one rank to another."""

    group: TracedGroup
    source: int = ANY
    destination: int = ANY
    tag: int = 0

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that take part in its calls."""
        return self.group.members if self.source == ANY else (self.source, self.destination)


@dataclass(eq=False, slots=True)
class SharedCall:
    """One call of a channel, as its ranks arrive at it."""

    channel: TracedChannel
    seq: int
    arrivals: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By rank: the call's index in its trace, and when it was made."""
    put_off: list[int] = field(default_factory=list)
    """The ranks that have gone on without waiting for it."""
    is_over: bool = False
    is_mismatched: bool = False


class Simulation:
    """Runs every rank's calls, and sends nothing.

    It changes the traces: waits are put off where they must be, and calls learn what only their peers knew.
    """

    def __init__(self, traces: Sequence[Trace], *, takes_any_message: bool = False) -> None:
        self.traces, self._takes_any_message = traces, takes_any_message
        self.made = [0] * len(traces)
        self.counts: list[Counter[TracedChannel]] = [Counter() for _ in traces]
        self.open: dict[tuple[TracedChannel, int], SharedCall] = {}
        self.blocked: dict[int, SharedCall] = {}
        self.clock = 0
        self._due: list[dict[int, list[SharedCall]]] = [defaultdict(list) for _ in traces]
        """The calls that each rank waits for, by the call before which it does."""
        self._ready = dict.fromkeys(reversed(range(len(traces))))
        self._ahead: dict[int, None] = {}
        """Ranks that have put off a wait go last, and by one call, so that it is put off no further than need be."""
        self._unwaited = [0] * len(traces)
        self._has_mismatch = False
        self._channel_of = functools.cache(_channel_of)

    def run(self) -> None:
        """Run until no rank can go on. Afterwards `open` is empty, unless the traces have a fault."""
        while True:
            while self._ready or self._ahead:
                self._advance((self._ready or self._ahead).popitem()[0])
            rank = None if self._has_mismatch else self._one_to_let_go()
            if rank is None:
                return
            self._due[rank][self.made[rank]].pop()
            self.blocked.pop(rank).put_off.append(rank)
            self._unwaited[rank] += 1
            self._ready[rank] = None

    def call(self, rank: int, shared: SharedCall) -> TracedCall:
        """A rank's part in a shared call."""
        return self.traces[rank].calls[shared.arrivals[rank][0]]

    def _advance(self, rank: int) -> None:
        calls, due = self.traces[rank].calls, self._due[rank]
        self.blocked.pop(rank, None)
        while True:
            awaited = due.get(index := self.made[rank], [])
            while awaited:
                if not awaited[-1].is_over:
                    self.blocked[rank] = awaited[-1]
                    return
                awaited.pop()
            due.pop(index, None)
            if index == len(calls):
                return
            call, channel = calls[index], self._channel_of(rank, calls[index])
            seq = self.counts[rank][channel] = self.counts[rank][channel] + 1
            shared = self.open.get((channel, seq)) or self.open.setdefault((channel, seq), SharedCall(channel, seq))
            self.made[rank] += 1
            self.clock += 1
            shared.arrivals[rank] = (index, self.clock)
            due[index + 1 + call.wait].append(shared)
            if len(shared.arrivals) == len(channel.ranks):
                self._end(shared)
            if self._unwaited[rank] and self._ready:
                self._ahead[rank] = None
                return

    def _end(self, shared: SharedCall) -> None:
        calls = tuple(self.call(rank, shared) for rank in shared.channel.ranks)
        agreed = pairing.agreed(calls, self._takes_any_message)
        if agreed is None:
            shared.is_mismatched = self._has_mismatch = True
            return
        shared.is_over = True
        del self.open[shared.channel, shared.seq]
        for rank, call in zip(shared.channel.ranks, agreed, strict=True):
            index, trace = shared.arrivals[rank][0], self.traces[rank]
            if rank in shared.put_off:
                self._unwaited[rank] -= 1
                call = call.but(wait=self.made[rank] - index - 1)
                trace.notes["the trace does not show the wait, which comes as early as the other ranks allow"] += 1
            trace.calls[index] = call
            if self.blocked.get(rank) is shared:
                self._ready[rank] = None

    def _one_to_let_go(self) -> int | None:
        """A rank whose wait is not certain, in a cycle of waits."""
        path: dict[int, SharedCall] = {}
        rank = next(iter(self.blocked), None)
        while rank in self.blocked and rank not in path:
            shared = path[rank] = self.blocked[rank]
            rank = next(other for other in shared.channel.ranks if other not in shared.arrivals)
        if rank not in path:
            return None
        cycle = list(path)[list(path).index(rank) :]
        free = (rank for rank in cycle if _may_go_on(rank, self.call(rank, path[rank])))
        return min(free, key=lambda rank: self.call(rank, path[rank]).op != "send", default=None)


def _channel_of(rank: int, call: TracedCall) -> TracedChannel:
    assert call.group
    if call.op not in MESSAGES:
        return TracedChannel(call.group)
    peer = call.members[call.peer]
    return TracedChannel(call.group, *((rank, peer) if call.op == "send" else (peer, rank)), call.tag)


def _may_go_on(rank: int, call: TracedCall) -> bool:
    """A rank that only gives may have been let go before the others came."""
    is_root = call.root != ANY and call.members[call.root] == rank
    gives = {"send": True, "broadcast": is_root, "scatter": is_root, "reduce": not is_root, "gather": not is_root}
    return not call.wait_is_certain or gives.get(call.op, False) or (call.op != "barrier" and not call.count)
