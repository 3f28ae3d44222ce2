"""The watchdog: read the journals, judge each world, and take stacks where they are needed."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from rankwatch.diagnose import wait_graph
from rankwatch.plugins import Plugins
from rankwatch.snapshot import Snapshot, ThreadStack
from rankwatch.verdict import Verdict
from rankwatch.watch import stacks, worlds
from rankwatch.watch.attempt import Attempt
from rankwatch.watch.evidence import Evidence, Finding, Member, weigh
from rankwatch.watch.roster import Roster
from rankwatch.watch.storage.sources import Sources
from rankwatch.watch.timings import Timings
from rankwatch.watch.worlds import Seat, World, Worlds

IMPATIENCE = 3.0
"""A wait of this length is blamed on someone if a timeout or the user cuts it short."""
_ANSWER_KEPT = 5.0
_QUIET_AFTER = 3.0
_QUIET_PERIOD = 1.0
_LONGEST_QUIET_PERIOD = 10.0
_QUIET_DUTY = 0.005
_SUSPENDED = 5.0
SAMPLE_PERIOD = 15.0
_MOST_SAMPLED = 4


@dataclass(eq=False)
class Case:
    """A world under watch."""

    world: World
    sources: Sources
    attempt: Attempt
    seats: Mapping[int, Seat] = field(default_factory=dict)
    latest: Snapshot | None = None
    closed: bool = False
    judged_at: float = 0.0
    cost: float = 0.0
    """The processor time of its last judging."""
    suspected_at: float = 0.0
    asked_at: float = float("-inf")
    sampled_at: float = float("-inf")
    sampled: dict[int, bool] = field(default_factory=dict)
    """The ranks whose stacks were taken in this wait, and whether by every means."""

    @property
    def is_partial(self) -> bool:
        """Some of its ranks are not below this watcher."""
        return len(self.seats) < self.world.size

    @property
    def has_blocked_ranks(self) -> bool:
        states = self.latest.ranks.values() if self.latest else ()
        still = (state for state in states if not state.ending and state.steady_for >= wait_graph.MOMENT)
        return any(state.stopped or any(map(wait_graph.holds_up, state.history.unfinished)) for state in still)


class Watchdog:
    def __init__(
        self, roster: Roster, plugins: Plugins, stall_after: float, timings: Timings, *, may_signal: bool = False
    ) -> None:
        """`may_signal`: the user lets it act on the job, so it may ask for stacks by a signal."""
        self.roster = roster
        self._timings = timings
        self.cases: list[Case] = []
        self.interruptions: list[float] = []
        self.hearsay: Callable[[], Verdict | None] = lambda: None
        """The judge's word on a world that other watchers see too."""
        self._plugins = plugins
        self._may_signal = may_signal
        self._stall_after = stall_after
        self._worlds = Worlds()
        self._awake_since = 0.0
        self._ticked_at = time.monotonic()

    def tick(self, *, last: bool = False) -> None:
        now = time.monotonic()
        if now - self._ticked_at > _SUSPENDED:
            self._awake_since = now
        processes = self.roster.processes.values()
        self.roster.poll(set(processes) if last else {s.process for c in self._open() for s in c.seats.values()})
        self._worlds.seat(processes)
        if last and not self.roster.has_blind_spots and (world := worlds.stillborn(processes)):
            self._worlds.all += [world] if all(world.began_at > other.began_at for other in self._worlds.all) else []
        self.cases += [
            Case(world, _sources(world), Attempt(self._timings)) for world in self._worlds.all[len(self.cases) :]
        ]
        questions = self.roster.questions()
        for case in self._open():
            late = {} if self.roster.has_blind_spots else worlds.latecomers(case.world, processes)
            case.seats = dict(sorted({**late, **case.world.seats}.items()))
            journals = {seat.process.reader.name for seat in case.seats.values() if not seat.moved_on}
            asked = [question for question in questions if question.journal in journals]
            if case.seats and (last or asked or self._is_due(case, now)):
                before = time.thread_time()
                self._judge(case, now, last=last)
                case.cost = time.thread_time() - before
            if asked:
                verdict = self.hearsay() if case.is_partial else None
                verdict = verdict or self._explain(case, now, min(question.waited for question in asked))
                for question in asked:
                    question.answer(verdict)
        self._ticked_at = time.monotonic()

    def current(self) -> Case | None:
        """The latest attempt; or an earlier world's fault that no later world has put behind it."""
        judged = [case for case in self.cases if case.attempt.finding and case.world.seats]
        faults = (case for case in judged if case.attempt.verdict.is_fault)
        return next((case for case in faults if not self.is_superseded(case)), judged[-1] if judged else None)

    def is_superseded(self, case: Case) -> bool:
        later = [other for other in self.cases[self.cases.index(case) + 1 :] if other.world.seats]
        if not later or not all(seat.left for seat in case.seats.values()):
            return False
        # Wrong numbers live on in processes that join a new world without having noticed a thing.
        if any(seat.moved_on for seat in case.seats.values()):
            return case.attempt.is_falling
        starts = (min(process.info.started_at for process in other.world.processes) for other in later)
        return any(not any(seat.process.alive_after(start) for seat in case.seats.values()) for start in starts)

    def nothing_seen(self) -> Finding:
        return weigh(Evidence(0, (), time.monotonic(), self._stall_after), {}, {}, self._plugins)

    def unjoined(self, *, last: bool) -> Case | None:
        world = None if self.roster.has_blind_spots else worlds.unjoined(self.roster.processes.values())
        if world is None or any(case.world.seats and case.world.began_at >= world.began_at for case in self.cases):
            return None
        case = Case(world, Sources(time.time()), Attempt(self._timings), seats=world.seats)
        fresh = self._look(case, time.monotonic(), self._stall_after, last=last)
        case.latest, case.attempt.is_falling = fresh.snapshot, self._is_falling(case, fresh.evidence)
        return case

    def stacks_of(self, seat: Seat, *, may_signal: bool) -> tuple[ThreadStack, ...]:
        by_pid = {process.info.pid: process for process in self.roster.processes.values() if process.gone_at is None}
        may_signal &= self._may_signal
        return stacks.take(seat.process, by_pid, may_signal=may_signal) if seat.process.gone_at is None else ()

    def close_finished(self) -> list[Case]:
        """Stop judging the worlds that are over, and free what only they needed."""
        over = [
            case
            for case in self._open()
            if case.attempt.finding and case is not self.cases[-1]
            if all(seat.moved_on or seat.process.settled for seat in case.seats.values())
        ]
        for case in over:
            self._judge(case, time.monotonic(), last=True)
            case.closed = True
        needed = {seat.process for case in self._open() for seat in case.seats.values()}
        for process in {p for case in over for p in case.world.processes if p.settled} - needed:
            self.roster.release(process)
        return over

    def _open(self) -> list[Case]:
        return [case for case in self.cases if not case.closed]

    def _is_due(self, case: Case, now: float) -> bool:
        processes = [seat.process for seat in case.seats.values()]
        quiet = all(p.steady_for > _QUIET_AFTER and (p.gone_at is None or p.settled) for p in processes)
        # A proven hang may stand for hours, and is the dearest state to judge. Only an ending can add to it.
        proven = case.attempt.is_hung and not case.is_partial and all(process.gone_at is None for process in processes)
        period = min(case.cost / _QUIET_DUTY, _LONGEST_QUIET_PERIOD) if proven else 0.0
        return not quiet or now - case.judged_at >= max(period, _QUIET_PERIOD)

    def _judge(self, case: Case, now: float, *, last: bool) -> None:
        case.judged_at = now
        alive = [seat.process for seat in case.seats.values() if seat.process.gone_at is None]
        if alive and all(process.stopped for process in alive):
            self._awake_since = now
        fresh = self._look(case, now, self._stall_after, last=last)
        falling = self._is_falling(case, fresh.evidence)
        if not falling and not last:
            if self._sample(case, fresh, now, thorough=True):
                fresh = self._look(case, now, self._stall_after)
            if now - case.asked_at > _ANSWER_KEPT:
                self._suspect(case, fresh, now)
        case.latest = fresh.snapshot
        case.attempt.update(fresh, falling=falling)

    def _explain(self, case: Case, now: float, waited: float) -> Verdict:
        """For a rank whose wait has run out. It is announced only if the job then fails: the rank may be polling."""
        if case.attempt.verdict.cause not in ("none", "unknown"):
            return case.attempt.verdict
        patience = min(waited / 2, IMPATIENCE)
        early = self._look(case, now, patience, timed_out=True)
        if not case.sampled:
            case.sampled_at = float("-inf")
        if self._sample(case, early, now, thorough=False):
            early = self._look(case, now, patience, timed_out=True)
        if early.verdict.cause in ("stalled", "deadlock", "transport"):
            case.attempt.suspicion, case.asked_at = early, now
        return early.verdict

    def _suspect(self, case: Case, fresh: Finding, now: float) -> None:
        tasks = (task for seat in case.seats.values() for task in seat.process.reader.history(seat.world).unfinished)
        if not any(task.awaited_at and now - task.awaited_at >= min(IMPATIENCE, self._stall_after) for task in tasks):
            case.attempt.suspicion = None
            for rank in case.sampled.keys() & case.seats.keys():
                case.seats[rank].process.stacks = ()
            case.sampled.clear()
        elif not fresh.verdict.is_fault and now - case.suspected_at >= _QUIET_PERIOD:
            case.suspected_at = now
            early = self._look(case, now, IMPATIENCE)
            if self._sample(case, early, now, thorough=False):
                early = self._look(case, now, IMPATIENCE)
            case.attempt.suspicion = early if early.verdict.cause in ("stalled", "deadlock") else None

    def _sample(self, case: Case, finding: Finding, now: float, *, thorough: bool) -> bool:
        verdict = finding.verdict
        culprits = [rank for rank in verdict.culprits[:_MOST_SAMPLED] if rank in case.seats]
        if thorough:
            wanted = [rank for rank in culprits if not case.sampled.get(rank)]
        else:
            wanted = culprits if now - case.sampled_at >= SAMPLE_PERIOD else []
        if verdict.cause != "stalled" or not wanted:
            return False
        for rank in wanted:
            seat = case.seats[rank]
            seat.process.stacks = self.stacks_of(seat, may_signal=thorough) or seat.process.stacks
            case.sampled[rank] = thorough
        case.sampled_at = now
        return True

    def _look(
        self, case: Case, now: float, stall_after: float, *, last: bool = False, timed_out: bool = False
    ) -> Finding:
        members = tuple(self._member(rank, seat, last=last) for rank, seat in case.seats.items())
        evidence = Evidence(case.world.size, members, now, stall_after, self._awake_since, timed_out=timed_out)
        readers = {seat.process.reader.name: seat.process.reader for seat in case.seats.values()}
        return weigh(evidence, readers, case.sources, self._plugins)

    def _member(self, rank: int, seat: Seat, *, last: bool) -> Member:
        process = seat.process
        member = Member(rank, process.reader.name, seat.world, process.info.host, process.info.pid)
        if seat.moved_on:
            return member
        return replace(
            member,
            steady_for=process.steady_for,
            stopped=process.stopped,
            told_to_end_at=process.told_to_end_at(self.interruptions),
            ending=process.ending(last_chance=last),
            stacks=process.stacks,
        )

    def _is_falling(self, case: Case, evidence: Evidence) -> bool:
        if any(m.told_to_end_at or (m.ending and m.ending.abnormal) for m in evidence.members):
            return True
        for member, seat in zip(evidence.members, case.seats.values(), strict=True):
            history = seat.process.reader.history(seat.world)
            if history.failed and not history.has_recovered:
                return True
            if seat.process.gone_at is not None and member.ending is None and not seat.moved_on:
                word = seat.process.reader.notes.exit
                if word is None or word.code:
                    return True  # its status is on its way
        return False


def _sources(world: World) -> Sources:
    return Sources(world.began_at - time.monotonic() + time.time())
