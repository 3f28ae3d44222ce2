"""A node's side: its worlds as parts for the judge, and parcels when there is cause. It touches no shared file."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rankwatch.snapshot import RankState, Snapshot, ThreadStack
from rankwatch.watch import worlds
from rankwatch.watch.cluster import excerpts
from rankwatch.watch.cluster.detail import Packer
from rankwatch.watch.cluster.messages import Inquiry, Parcel, Part, Ruling
from rankwatch.watch.watchdog import Case, Watchdog

_MOST_PARTS = 4
_MOST_DEEP = 2
_DUTY = 0.05


class Outbox(NamedTuple):
    parts: tuple[Part, ...] = ()
    parcels: Mapping[int, Parcel] = {}
    notes: tuple[str, ...] = ()
    interrupted_at: float | None = None


@dataclass(eq=False)
class _Entry:
    number: int
    part: Part | None = None
    parcel: Parcel | None = None
    snapshot: Snapshot | None = None
    state: int = 0
    round: float = 0.0
    next_parcel: float = 0.0
    inquiry: Inquiry | None = None
    stacks: dict[int, tuple[ThreadStack, ...]] = field(default_factory=dict)


class Reporter:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._entries: dict[object, _Entry] = {}
        self._numbers = itertools.count(1)
        self._packer = Packer()

    def report(self, ruling: Ruling | None, notes: tuple[str, ...], *, last: bool = False) -> Outbox:
        """`ruling` is None while no other watcher is known."""
        watchdog = self._watchdog
        # A job's main world may outlast any number of small ones beside it.
        lasting = [case for case in watchdog.cases[:-_MOST_PARTS] if case.is_partial and not case.closed][:_MOST_PARTS]
        recent = (*lasting, *watchdog.cases[-_MOST_PARTS:])
        cases: dict[object, Case] = {case: case for case in recent if case.world.seats}
        if (ruling or last) and (early := watchdog.unjoined(last=last)):
            info = early.world.processes[0].info
            cases[info.launch, info.program] = early
        # Ranks that died before they joined stay on record while their launcher starts others.
        fallen = (key for key, entry in self._entries.items() if entry.part and entry.part.is_falling)
        kept = [key for key in fallen if isinstance(key, tuple)][-_MOST_PARTS:]
        self._entries = {key: entry for key, entry in self._entries.items() if key in cases or key in kept}
        for key, case in cases.items():
            if key not in self._entries:
                self._entries[key] = _Entry(next(self._numbers))
            if case.latest:
                self._update(self._entries[key], case, case.latest, ruling, last=last or case.closed)
            if case.closed:
                case.latest = self._entries[key].snapshot = None
        entries = self._entries.values()
        states = [state for entry in entries if entry.snapshot for state in entry.snapshot.ranks.values()]
        # A signal that the ranks have survived no longer counts.
        told_at = min((s.told_to_end_at for s in states if s.told_to_end_at), default=math.inf if states else 0.0)
        return Outbox(
            tuple(entry.part for entry in entries if entry.part),
            {entry.number: entry.parcel for entry in entries if entry.parcel},
            notes,
            min((at for at in watchdog.interruptions if at >= told_at), default=None),
        )

    def _update(self, entry: _Entry, case: Case, seen: Snapshot, ruling: Ruling | None, *, last: bool) -> None:
        states, seats, attempt = seen.ranks.values(), case.seats.values(), case.attempt
        has_changed = entry.snapshot is None or not _is_same(entry.snapshot.ranks, seen.ranks)
        entry.snapshot, entry.state = seen, entry.state + has_changed
        left_at = max(seat.left_at or 0.0 for seat in seats) if all(seat.left for seat in seats) else None
        is_troubled = attempt.is_falling or attempt.verdict.proven or any(excerpts.is_stuck(seen, s) for s in states)
        marks = {}
        if case.is_partial and (ruling or last):
            marks = entry.part.marks if entry.part and entry.part.marks and not has_changed else excerpts.marks(seen)
            self._pack(entry, case, seen, ruling or Ruling(), last or left_at is not None, is_troubled)
        gone = [seat.process.gone_at for seat in seats]
        entry.part = Part(
            entry.number,
            case.world.rendezvous,
            seen.size,
            case.world.processes[0].info.program,
            min(seat.process.info.started_at for seat in seats),
            seen.now,
            tuple(map(excerpts.brief, states)),
            entry.state,
            entry.parcel.serial if entry.parcel else 0,
            marks,
            left_at,
            None if None in gone else max(filter(None, gone)),
            seen.awake_since,
            any(map(worlds.has_communicated, seats)),
            is_troubled,
            attempt.is_falling,
            any(seat.process.info.restarts_left for seat in seats),
            case.world.began_at,
            _ordinal(case.world),
        )

    def _pack(
        self, entry: _Entry, case: Case, seen: Snapshot, ruling: Ruling, is_over: bool, is_troubled: bool
    ) -> None:
        inquiry = ruling.inquiry if ruling.inquiry and not seen.ranks.keys().isdisjoint(ruling.inquiry.ranks) else None
        if inquiry != entry.inquiry:
            entry.inquiry, entry.state = inquiry, entry.state + 1
            wanted = [rank for rank in inquiry.ranks if rank in case.seats] if inquiry and inquiry.wants_stacks else []
            may_signal = inquiry is not None and inquiry.may_signal
            entry.stacks = {
                rank: self._watchdog.stacks_of(case.seats[rank], may_signal=may_signal) or entry.stacks.get(rank, ())
                for rank in wanted
            }
        is_owed, entry.round = is_over or ruling.round != entry.round, ruling.round
        if not (is_owed or is_troubled or ruling.wants_parcels) or (entry.parcel and entry.parcel.state == entry.state):
            return
        if time.monotonic() < entry.next_parcel and not is_owed:
            return
        before = time.thread_time()
        deep = set(inquiry.ranks if inquiry else ())
        if case.attempt.verdict.proven:  # the job may run on, and the calls that differ leave the excerpt
            culprits = case.attempt.verdict.culprits
            deep |= {*culprits[:_MOST_DEEP], *[rank for rank in seen.ranks if rank not in culprits][:_MOST_DEEP]}
        ranks = {rank: replace(s, stacks=entry.stacks.get(rank) or s.stacks) for rank, s in seen.ranks.items()}
        timed, is_stall = not is_troubled or not ruling.wants_parcels, not case.attempt.verdict.proven
        is_stall &= inquiry is None or inquiry.wants_stacks
        detail = excerpts.detail(replace(seen, ranks=ranks), deep, timed=timed, is_stall=is_stall)
        entry.parcel = Parcel(
            entry.parcel.serial + 1 if entry.parcel else 1,
            entry.state,
            seen.now,
            self._packer.pack(detail),
            inquiry.at if inquiry else 0.0,
            any(len(state.tasks) < len(seen.ranks[state.rank].tasks) for state in detail.states),
            not deep.isdisjoint(seen.ranks),
        )
        entry.next_parcel = time.monotonic() + (time.thread_time() - before) / _DUTY


def _ordinal(world: worlds.World) -> int:
    seat = next(iter(world.seats.values()))
    earlier = (join for number, join in seat.process.reader.notes.joins.items() if number < (seat.world or 0))
    return sum((join.rendezvous, join.size, join.failed) == (world.rendezvous, world.size, False) for join in earlier)


def _is_same(before: Mapping[int, RankState], now: Mapping[int, RankState]) -> bool:
    """But for what a summary's briefs say."""

    def facts(state: RankState) -> object:
        tasks = len(state.tasks) if state.ending else id(state.tasks)
        return tasks, state.closed, state.complete, state.stopped, state.told_to_end_at, state.ending, state.bookmark

    return before.keys() == now.keys() and all(facts(before[rank]) == facts(now[rank]) for rank in now)
