"""One attempt before the judge: when to look at it, what to ask its nodes for, and its verdict over time."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from rankwatch.plugins import Plugins
from rankwatch.watch.attempt import Attempt
from rankwatch.watch.cluster import triage
from rankwatch.watch.cluster.attempts import SharedWorld, Witness
from rankwatch.watch.cluster.detail import Detail
from rankwatch.watch.cluster.messages import Inquiry
from rankwatch.watch.cluster.testimony import Reading, Statement, Testimony
from rankwatch.watch.evidence import Evidence, Finding
from rankwatch.watch.storage.sources import Sources
from rankwatch.watch.timings import Timings
from rankwatch.watch.watchdog import IMPATIENCE, SAMPLE_PERIOD

_DUTY = 0.2
_STANDING_DUTY = 0.02
_AFTERSHOCK = 1.0
"""Victims fail before their culprit's end has been reported."""
_SHUTDOWN = 2.0
_FIRST_ROUND, _LAST_ROUND = 5.0, 60.0
_MOST_ASKED = 4


class Hearing:
    def __init__(self, world: SharedWorld, plugins: Plugins, stall_after: float, now: float, timings: Timings) -> None:
        self.world = world
        self.attempt = Attempt(timings)
        self.wants_parcels = False
        self.round = 0.0
        self.inquiry: Inquiry | None = None
        self.ended_at: float | None = None
        """When it was decided to end the job. What follows is no news."""
        self.is_closed = False
        self._plugins = plugins
        self._stall_after = stall_after
        self._reading = Reading()
        self._sources = Sources(time.time() - max(0.0, now - world.began_at))
        self._examined: set[bytes] = set()
        self._disputed: bytes | None = None
        self._asked_at = self._next_look = -math.inf
        self._round_is_open = False
        self._gap = _FIRST_ROUND
        self._fell_at: float | None = None
        self._preempted: set[str] | None = None
        self._news: object = None
        self._ended = 0

    def hear(self, now: float, patience: float, *, last: bool = False) -> bool:
        """Return whether a routine look has been taken, which is worth storing though it has no news."""
        members = self.world.members
        if self.ended_at is not None or not members:
            return False
        live = [one for one in members if not one.has_stopped]
        falling = any(one.part.is_falling for one in members)
        self._fell_at = (self._fell_at or now) if falling else None
        was_asking = self.wants_parcels or self._round_is_open
        self.wants_parcels = self._is_suspect(members, now)
        self._plan_round(members, now)
        if not was_asking:
            self._asked_at = now
        if not self.wants_parcels:
            self.inquiry = self.attempt.suspicion = None
        if not (self.wants_parcels or self._round_is_open or last):
            return False
        current = {one.key for one in members if _is_current(one, self._asked_at, now, patience)}
        awaited = any(one.key not in current for one in live) and now - self._asked_at < 2 * patience
        if not last and (awaited or self._awaits_answer(live, now, patience) or not self._is_due(members, now)):
            return False
        before = time.thread_time()
        reported = min((one.now for one in live if one.key in current), default=max(one.now for one in members))
        is_settled = last or not live or self._fell_at is None or reported >= self._fell_at + _AFTERSHOCK
        preempted = self._find_preempted(now)
        statements = [_statement(one, one.key in current, one.node.name in preempted) for one in members]
        testimony = Testimony(reported, statements)
        has_judged = self._judge(testimony, members, now, falling=falling, is_settled=is_settled, last=last)
        cost = time.thread_time() - before
        is_standing = self.attempt.verdict.proven and not (
            self.attempt.is_pending or self.attempt.verdict.provisional or falling
        )
        self._next_look = now + (max(1.0, cost / _STANDING_DUTY) if is_standing else cost / _DUTY) * has_judged
        was_round, self._round_is_open = self._round_is_open, self._round_is_open and not has_judged
        return was_round and has_judged

    def release(self) -> None:
        """Keep only the verdict: the rest is as large as the job, which may restart any number of times."""
        self._reading, self._sources, self.attempt.suspicion = Reading(), Sources(0.0), None
        if finding := self.attempt.finding:
            evidence, snapshot = replace(finding.evidence, sources={}), replace(finding.snapshot, ranks={}, sources={})
            self.attempt.finding = Finding(finding.verdict, evidence, {}, snapshot)

    def _is_suspect(self, members: Sequence[Witness], now: float) -> bool:
        if self._disputed is None and (found := triage.disagreement((one.part for one in members), self._examined)):
            self._disputed, self.inquiry = found[0], Inquiry(now, found[1])
        if self.attempt.verdict.proven and not self.attempt.is_pending and not self.attempt.is_live:
            return any(one.part.is_falling for one in members)  # it has happened for good, and the job runs on
        troubled = any(one.part.is_troubled and not one.node.is_silent for one in members)
        return troubled or self._disputed is not None or self.attempt.verdict.is_fault or self.attempt.is_pending

    def _plan_round(self, members: Sequence[Witness], now: float) -> None:
        """So that `analyze` has something to read while the job runs, and a node that leaves has a verdict."""
        ended = sum(one.node.summary.has_ended for one in members)
        if not self._round_is_open and (
            ended != self._ended or now >= max(self.round, self.world.began_at) + self._gap
        ):
            self.round, self._round_is_open, self._ended = now, True, ended
            self._gap = min(2 * self._gap, _LAST_ROUND)

    def _is_due(self, members: Sequence[Witness], now: float) -> bool:
        news = sum(one.part.is_falling + one.has_stopped for one in members)
        is_due, self._news = now >= self._next_look or news != self._news, news
        return is_due

    def _awaits_answer(self, live: Sequence[Witness], now: float, patience: float) -> bool:
        inquiry = self.inquiry
        if inquiry is None or now - inquiry.at > 2 * patience:
            return False
        asked = (one for one in live if any(brief.rank in inquiry.ranks for brief in one.part.ranks))
        return any(not one.parcel or one.parcel.inquiry != inquiry.at for one in asked)

    def _find_preempted(self, now: float) -> set[str]:
        """The watchers that were signalled while all was well, unless the others soon were too."""
        if self._preempted is not None:
            return self._preempted
        members = self.world.members
        told = {one.node.name: at + one.node.offset for one in members if (at := one.node.summary.interrupted_at)}
        first = min(told.values(), default=math.inf)
        if now < first + _SHUTDOWN + _AFTERSHOCK:
            return set()
        together = {name for name, at in told.items() if at < first + _SHUTDOWN}
        was_well = not self.attempt.suspicion and self.attempt.verdict.cause in ("none", "unknown")
        was_well &= self._fell_at is None or self._fell_at > first
        self._preempted = together if was_well and len(together) < len(members) else set()
        return self._preempted

    def _judge(
        self,
        testimony: Testimony,
        members: Sequence[Witness],
        now: float,
        *,
        falling: bool,
        is_settled: bool,
        last: bool,
    ) -> bool:
        """False where it is too soon to say."""
        for detail in self._reading.details(testimony).values():
            if isinstance(detail, Detail):
                self._sources.adopt(detail.sources)
        awake_since = max(one.part.awake_since and one.part.awake_since + one.node.offset for one in members)
        evidence = Evidence(self.world.size, (), now, self._stall_after, awake_since)
        fresh = self._reading.weigh(testimony, evidence, self._sources, self._plugins)
        verdict, attempt = fresh.verdict, self.attempt
        if self._disputed is not None:
            self._examined.add(self._disputed)
            self._disputed = None
        if not last and (self._inquires(fresh, members, now, thorough=True) or not (verdict.proven or is_settled)):
            return False
        if attempt.suspicion and any(rank not in fresh.snapshot.ranks for rank in attempt.suspicion.verdict.culprits):
            attempt.suspicion = None
        if self.wants_parcels and not (falling or last or verdict.is_fault):
            early = self._reading.weigh(
                testimony, replace(evidence, stall_after=IMPATIENCE), self._sources, self._plugins
            )
            self._inquires(early, members, now, thorough=False)
            attempt.suspicion = early if early.verdict.cause in ("stalled", "deadlock") else None
        attempt.update(fresh, falling=falling)
        return True

    def _inquires(self, finding: Finding, members: Sequence[Witness], now: float, *, thorough: bool) -> bool:
        """Ask the culprits' nodes for what would sharpen the verdict, unless they have been asked."""
        verdict, asked = finding.verdict, self.inquiry
        culprits = [rank for rank in verdict.culprits[:_MOST_ASKED] if rank in finding.snapshot.ranks]
        is_stall = verdict.cause == "stalled"
        if not culprits or not (thorough or is_stall):
            return False
        if asked and set(culprits) <= set(asked.ranks) and asked.wants_stacks >= is_stall:
            if not is_stall or asked.may_signal or (not thorough and now - asked.at < SAMPLE_PERIOD):
                return False
        elif not is_stall:
            has_source = all(site.file in self._sources for site in verdict.sites[:1])
            is_short = verdict.cause != "died" and any(one.parcel and one.parcel.is_cut for one in members)
            is_short |= any(task.handling for rank in culprits for task in finding.snapshot.ranks[rank].tasks)
            if (has_source and not is_short) or (
                asked and not asked.wants_stacks and len(asked.ranks) > 4 * _MOST_ASKED
            ):
                return False
        blamed = set(verdict.culprits)
        others = [row.ranks[0] for row in verdict.calls if row.ranks and row.ranks[0] not in blamed and not is_stall]
        earlier = asked.ranks if asked and not is_stall else ()
        ranks = tuple(dict.fromkeys((*culprits, *others[:2], *earlier)))
        self.inquiry = Inquiry(now, ranks, is_stall, is_stall and thorough)
        return True


def _is_current(one: Witness, asked_at: float, now: float, patience: float) -> bool:
    """Whether its parcel shows its ranks as they are. An older one would make a busy rank look idle."""
    parcel, part, node = one.parcel, one.part, one.node
    if parcel is None or node.is_silent:
        return False
    if node.summary.has_ended and part.left_at is None and now - node.heard_at > 2 * patience:
        return False  # its ranks have outlived it
    is_recent = parcel.now + node.offset >= asked_at - 0.5 and part.now - parcel.now < patience
    return parcel.state >= part.state or is_recent


def _statement(one: Witness, is_current: bool, was_preempted: bool) -> Statement:
    node, part = one.node, one.part
    return Statement(
        f"{node.name}-{part.number}",
        node.summary.host,
        tuple(brief.rank for brief in part.ranks),
        one.parcel,
        one.parcel_offset,
        part.ranks if one.parcel and one.parcel.state == part.state and one.parcel.now < part.now else (),
        is_current,
        node.heard_at if node.is_silent and part.left_at is None else None,
        was_preempted,
    )
