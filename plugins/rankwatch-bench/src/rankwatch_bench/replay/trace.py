"""What a replay knows of a rank, whichever format it came from."""

from __future__ import annotations

import functools
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct, structs

from rankwatch import ANY, Verdict
from rankwatch_bench.collectives import WIDTHS

MESSAGES = ("send", "recv")
WORLD = "default"


class FaultyTraces(Exception):
    """The ranks' traces do not fit together."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.summary)
        self.verdict = verdict


class TracedGroup(Struct, frozen=True, order=True, cache_hash=True):
    """A group of the recorded job. `members` are global ranks, and empty for as long as they are not known."""

    name: str
    members: tuple[int, ...] = ()
    description: str = ""

    @property
    def label(self) -> str:
        """The name to show: its description, if that says anything."""
        return self.name if self.description in ("", "undefined", "default_pg") else self.description


class TracedCall(Struct, frozen=True, cache_hash=True):
    """One call of a trace.

    Counts and splits are those of `rankwatch.backend.Request`. Roots and peers count within the group.
    """

    op: str
    dtype: str = ""
    count: int = 0
    group: TracedGroup | None = None
    """None where the trace has lost it."""
    reduce_op: str = ""
    root: int = ANY
    peer: int = ANY
    tag: int = 0
    send_splits: tuple[int, ...] = ()
    recv_splits: tuple[int, ...] = ()
    size: int = 0
    """How many members the arguments show its group to have. In an all_gather with 0, `count` is one part."""
    position: int = ANY
    """The caller's place in its group, where the trace shows it."""
    wait: int = 0
    """How many more calls the rank makes before it waits for this one."""
    wait_is_certain: bool = False
    """The trace shows that wait. Any other may be put off, if the ranks would otherwise wait for each other."""

    @property
    def members(self) -> tuple[int, ...]:
        """Its group's global ranks, if they are known."""
        return self.group.members if self.group else ()

    @property
    def bytes(self) -> int:
        """The size of the whole buffer, as nccl-tests counts it."""
        return self.count * WIDTHS.get(self.dtype, 0) * (len(self.members) if self.op in ("gather", "scatter") else 1)

    def fits(self, rank: int, members: Sequence[int]) -> bool:
        """Whether its arguments allow it to have run on a group that holds its rank."""
        size = len(members)
        if self.op == "all_to_all" and not self.size and self.count % size:
            return False
        is_in_place = self.position == ANY or self.position == members.index(rank)
        return self.size in (0, size) and max(self.root, self.peer) < size and is_in_place

    def but(self, **changes: Any) -> TracedCall:
        """A copy with some fields changed."""
        return shared(structs.replace(self, **changes))


@functools.lru_cache(maxsize=1 << 16)
def shared(call: TracedCall) -> TracedCall:
    """One object for equal calls, so that a long trace costs a pointer for each."""
    return call


@dataclass
class Trace:
    """One rank's calls, in order."""

    rank: int
    source: str
    calls: list[TracedCall] = field(default_factory=list)
    nodes: array[int] = field(default_factory=lambda: array("q"))
    """For each call, the number by which it is found in the source."""
    groups: list[TracedGroup] = field(default_factory=list)
    """Those that the source lists."""
    world: int = 0
    """The world's size, if the source states it."""
    notes: Counter[str] = field(default_factory=Counter)
    """What was assumed or changed, and for how many calls."""

    def rewrite(self, change: Callable[[TracedCall], TracedCall]) -> None:
        """Replace each call by what a function makes of it."""
        self.calls = list(map(functools.cache(change), self.calls))

    def note(self, text: str, applies: Callable[[TracedCall], object]) -> None:
        """Add a note about the calls to which it applies, if there are any."""
        if count := sum(n for call, n in Counter(self.calls).items() if applies(call)):
            self.notes[text] += count

    def name(self, call: TracedCall) -> str:
        """Where the first such call is, as in `rank-1.json: node 47 (all_reduce)`."""
        return f"{self.source}: node {self.nodes[self.calls.index(call)]} ({call.op})"


class PackedTrace(NamedTuple):
    """A trace on its way to another rank."""

    rank: int
    source: str
    table: list[TracedCall]
    order: list[int]
    nodes: bytes
    groups: list[TracedGroup]
    world: int
    notes: dict[str, int]

    @classmethod
    def of(cls, trace: Trace) -> PackedTrace:
        """Pack a trace."""
        table: dict[TracedCall, int] = {}
        order = [table.setdefault(call, len(table)) for call in trace.calls]
        nodes, notes = trace.nodes.tobytes(), dict(trace.notes)
        return cls(trace.rank, trace.source, list(table), order, nodes, trace.groups, trace.world, notes)

    def unpacked(self) -> Trace:
        """The trace again."""
        calls = list(map(list(map(shared, self.table)).__getitem__, self.order))
        return Trace(
            self.rank, self.source, calls, array("q", self.nodes), self.groups, self.world, Counter(self.notes)
        )


def notes(traces: Iterable[Trace]) -> list[str]:
    """Each note once, with the calls of all ranks that it is about."""
    total = sum((trace.notes for trace in traces), Counter())
    return [f"{text} ({count:,} call{'s' * (count != 1)})" for text, count in sorted(total.items())]


def used_groups(traces: Sequence[Trace]) -> list[TracedGroup]:
    """The groups that the calls run on, in one order on every rank."""
    return sorted({call.group for trace in traces for call in set(trace.calls) if call.group})
