"""The nodes' word on one attempt. It gives the same snapshot to the judge, and to `analyze` on any machine."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import Struct, structs

from rankwatch.diagnose.engine import judge
from rankwatch.diagnose.gc_pause import gc_paused
from rankwatch.plugins import Plugins
from rankwatch.snapshot import RankState, SilentNode, Snapshot
from rankwatch.stack import Raised
from rankwatch.text import ranks
from rankwatch.watch.cluster import messages
from rankwatch.watch.cluster.detail import Detail, Unpacker, without_details
from rankwatch.watch.cluster.messages import Brief, Damaged, Parcel
from rankwatch.watch.evidence import Evidence, Finding

FILE = "nodes.bin"
LARGEST = 256 * 1024 * 1024


class Statement(Struct, frozen=True):
    """One part, as the judge held it."""

    name: str
    host: str
    ranks: tuple[int, ...]
    parcel: Parcel | None
    offset: float
    briefs: tuple[Brief, ...] = ()
    """Newer than the parcel, where its ranks have not moved since."""
    is_current: bool = True
    """Otherwise all that is known of its ranks is how some have ended."""
    silent_since: float | None = None
    was_preempted: bool = False
    """It was told to end while the job was well, and the other nodes were not."""


class Testimony(Struct, frozen=True):
    now: float
    """The latest instant that every node has reported on."""
    statements: Sequence[Statement]


@dataclass(frozen=True)
class Packed:
    """The parts of its file, made only if it is stored."""

    testimony: Testimony

    def __iter__(self) -> Iterator[bytes]:
        yield messages.encode(self.testimony)

    def without_details(self, shown: Callable[[Raised], str]) -> Packed:
        def cut(one: Statement) -> Statement:
            with contextlib.suppress(Damaged):
                if one.parcel and one.parcel.has_details:
                    body = without_details(one.parcel.body, shown)
                    return structs.replace(one, parcel=structs.replace(one.parcel, body=body))
            return one

        return Packed(Testimony(self.testimony.now, [*map(cut, self.testimony.statements)]))


class Reading:
    """It decodes each parcel once."""

    def __init__(self) -> None:
        self._unpacker = Unpacker()
        self._details: dict[str, tuple[Parcel, Detail | str]] = {}

    def details(self, testimony: Testimony) -> dict[str, Detail | str]:
        """By statement; or what is wrong with its parcel."""
        for one in testimony.statements:
            if one.parcel and (one.name not in self._details or self._details[one.name][0] is not one.parcel):
                self._details[one.name] = (one.parcel, self._unpack(one.parcel, one.offset))
        return {one.name: self._details[one.name][1] for one in testimony.statements if one.parcel}

    @gc_paused()
    def weigh(self, testimony: Testimony, evidence: Evidence, sources: Mapping[str, str], plugins: Plugins) -> Finding:
        details = self.details(testimony)
        notes = [f"the parcel of {name} {what}" for name, what in details.items() if isinstance(what, str)][:5]
        states: dict[int, RankState] = {}
        uncounted: set[str] = set()
        for one in testimony.statements:
            if isinstance(detail := details.get(one.name), Detail):
                states.update((state.rank, state) for state in _states(one, detail) if 0 <= state.rank < evidence.size)
                uncounted |= detail.uncounted
        silent = tuple(
            SilentNode(one.host, unknown, one.silent_since)
            for one in testimony.statements
            if one.silent_since is not None and (unknown := tuple(rank for rank in one.ranks if rank not in states))
        )
        clock = (testimony.now, evidence.stall_after, evidence.awake_since)
        snapshot = Snapshot(
            evidence.size, dict(sorted(states.items())), *clock, frozenset(uncounted), sources, False, silent
        )
        verdict = judge(snapshot, plugins, evidence.explanations)
        if silent and not verdict.hosts:
            hosts = Counter(node.host for node in silent)
            where = next(iter(hosts)) if len(hosts) == 1 else f"{len(hosts):,} hosts"
            notes.append(
                f"the watcher of {ranks(rank for node in silent for rank in node.ranks)} on {where} fell silent"
            )
        evidence = replace(evidence, sources=dict(sources), nodes=FILE)
        return Finding(replace(verdict, notes=(*verdict.notes, *notes)), evidence, {FILE: Packed(testimony)}, snapshot)

    def _unpack(self, parcel: Parcel, offset: float) -> Detail | str:
        try:
            return self._unpacker.unpack(parcel.body, offset)
        except Damaged as error:
            return str(error)


def _states(one: Statement, detail: Detail) -> list[RankState]:
    briefs = {brief.rank: brief for brief in one.briefs}
    found = []
    for state in detail.states:
        if brief := briefs.get(state.rank):
            polled_at = brief.polled_at + one.offset
            state = replace(state, steady_for=brief.steady_for, polled_at=polled_at, free_threads=brief.free_threads)
        if one.is_current or state.ending:
            found.append(replace(state, told_to_end_at=None) if one.was_preempted else state)
    return found
