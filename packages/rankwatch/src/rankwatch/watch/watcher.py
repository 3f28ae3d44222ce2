"""The watcher's thread: tick the watchdog, publish what it finds, and decide whether the job should end."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from rankwatch.exchange import Exchange
from rankwatch.plugins import Plugins
from rankwatch.verdict import Verdict
from rankwatch.watch import policy
from rankwatch.watch.attempt import identity
from rankwatch.watch.builder import Builder
from rankwatch.watch.cluster import shared_folder
from rankwatch.watch.cluster.courier import Courier
from rankwatch.watch.cluster.judge import Judge
from rankwatch.watch.cluster.messages import Ruling
from rankwatch.watch.cluster.reporter import Reporter
from rankwatch.watch.ending import WorldEnder, runs_other_worlds
from rankwatch.watch.environment import install_hint
from rankwatch.watch.evidence import Finding
from rankwatch.watch.roster import Roster
from rankwatch.watch.storage.archive import Archive
from rankwatch.watch.storage.folder import Run
from rankwatch.watch.timings import Timings
from rankwatch.watch.watchdog import Case, Watchdog

_DUTY = 0.02


@dataclass(frozen=True)
class Options:
    folder: Path
    stall_after: float = 60.0
    kill: bool = False
    kill_after: float | None = None
    timings: Timings = field(default_factory=Timings)


@dataclass(frozen=True)
class Voice:
    """How the watcher speaks to the user."""

    warn: Callable[[str], None]
    announce: Callable[[Verdict, Path], None]
    """With the page that has its details."""
    relay: Callable[[Verdict], None]
    """For a verdict that another watcher has reached, and printed in full."""
    inform: Callable[[str], None]


class Watcher:
    def __init__(self, options: Options, spool: Path | None, plugins: Plugins, voice: Voice) -> None:
        self.wants_end = False
        self.hang: Verdict | None = None
        """The reported fault for which ranks wait."""
        self.has_a_fault = False
        """A reported fault has not been withdrawn."""
        self.has_blocked_ranks = False
        """A live rank of its own stands still in a call."""
        self.keeps_journals = False
        """The spool holds evidence that the run folder lacks."""
        self._spool = spool
        self.is_relaying = False
        """Its last verdict is another watcher's."""
        self.watchdog = Watchdog(
            Roster(spool, owned=True), plugins, options.stall_after, options.timings, may_signal=options.kill
        )
        self.watchdog.hearsay = self._hearsay
        self._options = options
        self.timings = options.timings
        self._voice = voice
        self._kill_after = math.inf if options.kill_after is None else options.kill_after
        self._archive = Archive(options.folder, Run("", str(spool or ""), options.stall_after), plugins, voice.warn)
        exchanges = plugins.call("rankwatch_open_exchange", expect=Exchange, folder=options.folder)
        self._courier = Courier(
            exchanges[0] if exchanges else shared_folder.rankwatch_open_exchange(options.folder),
            self._archive,
            lambda earlier: Judge(
                earlier, self._archive, plugins, options.stall_after, self._announce, self._is_own, options.timings
            ),
            self._fail,
            self._kill_after if options.kill else None,
        )
        self._reporter = Reporter(self.watchdog)
        self._builder = Builder(spool, options.timings.build_period)
        self._ender = WorldEnder()
        self._on_top: Case | None = None
        self._relayed: object = None
        self._lacks_since: float | None = None
        self._failure = ""
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def start(self) -> None:
        self._courier.start()
        self._thread.start()

    @property
    def has_acted(self) -> bool:
        """Whether a fault has ended the job, or one world of it."""
        return self.wants_end or bool(self._ender.ended)

    @property
    def has_running_ranks(self) -> bool:
        seats = (seat for case in self.watchdog.cases.copy() for seat in case.seats.values())
        return not self._failure and any(seat.process.is_running for seat in seats)

    def finish(self) -> Verdict:
        """Take a last look, and store the final verdicts."""
        self._stopping.set()
        self._thread.join(30)
        self._builder.stop()
        if not self._thread.is_alive():
            self._guarded(lambda: self.watchdog.tick(last=True))
            self._guarded(lambda: self._report(last=True))
        self._archive.run = replace(self._archive.run, spool="")
        shared = self._courier.finish()
        is_foreign = shared is not None and not self._is_own(self._courier.ruling.rendezvous, shared)
        verdict = self._conclude(None if is_foreign else shared, is_beside_another_job=is_foreign)
        self._archive.drain()
        if self._spool and self._archive.has_lost_evidence and self.watchdog.cases:
            self.keeps_journals = True
            kept = self._spool / "run" if self._archive.store_elsewhere(self._spool / "run") else self._spool
            self._voice.inform(f"the journals are kept in {self._spool}. Read them with: rankwatch analyze {kept}")
        return verdict

    @property
    def page(self) -> Path:
        return self._archive.page

    def _announce(self, verdict: Verdict) -> None:
        self._voice.announce(verdict, self.page)

    def _conclude(self, shared: Verdict | None, *, is_beside_another_job: bool) -> Verdict:
        current = self.watchdog.current()
        earlier = []
        for case in self.watchdog.cases:
            if case is not current and case.attempt.finding and case.world.seats and not (shared and case.is_partial):
                verdict = case.attempt.finding.verdict
                if not case.closed:
                    self._publish(case, final=True)
                earlier += [f"attempt {self._archive.name_of(case)}: {verdict.summary}"] if verdict.is_fault else []
        ruling = self._courier.ruling
        if shared and shared.is_fault and ruling.is_superseded:
            earlier += [f"attempt {name}: {shared.summary}" for *key, name in ruling.names if (*key,) == ruling.attempt]
        finding = current.attempt.finding if current else None
        stamped = self._stamp(finding or self.watchdog.nothing_seen(), tuple(earlier[-3:]), final=True)
        stands = shared is not None and shared.is_fault and not (ruling.is_superseded or stamped.verdict.is_fault)
        is_others = self._courier.has_company and (current is None or current.is_partial or stands)
        self._archive.put(
            current, stamped, on_top=True, if_absent=is_others and (shared is not None or is_beside_another_job)
        )
        self.is_relaying = is_others and shared is not None and not self._courier.is_judge
        return shared if is_others and shared else stamped.verdict

    def _loop(self) -> None:
        pause = self._options.timings.poll_period
        while not self._stopping.wait(pause) and not self._failure:
            before = time.thread_time()
            self._guarded(self._tick)
            self._builder.tick()
            pause = min(
                max(self._options.timings.poll_period, (time.thread_time() - before) / _DUTY),
                self._options.timings.longest_poll_period,
            )
            is_pending = any(case.attempt.is_pending and not case.closed for case in self.watchdog.cases)
            if is_pending or self._courier.ruling.wants_parcels:
                pause = self._options.timings.poll_period

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not self._failure:
            self._failure = f"the watcher stopped on {type(error).__name__}: {error}"
            self._voice.warn(f"{self._failure}; the job runs on unwatched")
            self._courier.halt()

    def _tick(self) -> None:
        self.watchdog.tick()
        closed, current, now = self.watchdog.close_finished(), self.watchdog.current(), time.monotonic()
        self._report()
        is_in_touch = self._courier.is_in_touch
        own = [case for case in self.watchdog.cases if not (case.is_partial and is_in_touch)]
        ruling = self._own_ruling() if is_in_touch else Ruling()
        is_outdated = self._on_top is not current and (self._on_top is not None or ruling.is_superseded)
        for case in own:
            finding, news = case.attempt.finding, case.attempt.has_news(now)
            takes_over = case is current and is_outdated and not case.attempt.is_pending
            if finding and case.world.seats and (news or takes_over or case in closed):
                verdict = self._publish(case, final=case.closed, on_top=case is current)
                if news:
                    case.attempt.announced = verdict
                    self._archive.catch_up()
                    self._announce(verdict)
        for case in self.watchdog.cases:
            finding, said = case.attempt.finding, case.attempt.announced
            if said and said.is_fault and case not in own and not case.attempt.verdict.is_fault:
                case.attempt.announced = None  # it spoke while no other watcher was in touch
                if not (self._hearsay() or case.attempt.is_falling):
                    self._announce(case.attempt.verdict)
            if finding and case.closed and case is not current and not finding.verdict.is_fault and finding.journals:
                case.attempt.finding = replace(finding, journals={}, snapshot=replace(finding.snapshot, ranks={}))
        live = [case for case in own if case.attempt.announced and not self.watchdog.is_superseded(case)]
        self._relay(ruling)
        hangs = [case.attempt.announced for case in live if case.attempt.has_waiting_ranks]
        hangs += [ruling.verdict] if ruling.is_hung else []
        self.hang = max((one for one in hangs if one and one.is_fault), key=lambda one: one.proven, default=None)
        self.has_a_fault = any(one and one.is_fault for one in (ruling.verdict, *(c.attempt.verdict for c in live)))
        self.has_blocked_ranks = any(case.has_blocked_ranks for case in self.watchdog.cases if not case.closed)
        if self._options.kill:
            self._end_what_is_faulty(live, ruling, now)
        self._warn_of_lacks(now)

    def _end_what_is_faulty(self, live: list[Case], ruling: Ruling, now: float) -> None:
        faulty = [case for case in live if self._should_end(case, now)]
        is_ordered = self._obeys(ruling)
        if is_ordered:
            faulty += self._parts_of(ruling.rendezvous)[-1:]
        if not self._ender.ended.issuperset(faulty) or (is_ordered and not faulty):
            if runs_other_worlds(self.watchdog, faulty) and faulty:
                self._ender.end(faulty)
            else:
                self.wants_end = True
        self._ender.tick()

    def _parts_of(self, rendezvous: str) -> list[Case]:
        return [case for case in self.watchdog.cases.copy() if case.world.rendezvous == rendezvous and case.is_partial]

    def _is_own(self, rendezvous: str, verdict: Verdict) -> bool:
        """Whether the judge's verdict may be on this watcher's job. One with no world of its own cannot tell."""
        has_joined = any(case.world.rendezvous for case in self.watchdog.cases.copy())
        return not has_joined or bool(self._parts_of(rendezvous)) or self._has_a_culprit(verdict)

    def _has_a_culprit(self, verdict: Verdict) -> bool:
        own = {(process.info.host, process.info.pid) for process in self.watchdog.roster.processes.copy().values()}
        return any((process.host, process.pid) in own for process in verdict.processes)

    def _own_ruling(self) -> Ruling:
        ruling = self._courier.ruling
        verdict = ruling.verdict or ruling.suspicion
        return ruling if verdict is None or self._is_own(ruling.rendezvous, verdict) else Ruling()

    def _report(self, *, last: bool = False) -> None:
        ruling = self._courier.ruling if self._courier.has_company else None
        self._courier.send(self._reporter.report(ruling, self._notes(is_short=not self.watchdog.cases), last=last))

    def _relay(self, ruling: Ruling) -> None:
        verdict = ruling.verdict
        said = (ruling.attempt, identity(verdict)) if verdict and verdict.is_fault else None
        if verdict and said != self._relayed:
            is_withdrawal = isinstance(self._relayed, tuple) and self._relayed[0] == ruling.attempt
            if not self._courier.is_judge and (said or is_withdrawal):
                (self._announce if ruling.is_unspoken else self._voice.relay)(verdict)
            self._relayed = said

    def _hearsay(self) -> Verdict | None:
        ruling = self._own_ruling()
        return ruling.verdict if ruling.verdict and ruling.verdict.is_fault else ruling.suspicion

    def _obeys(self, ruling: Ruling) -> bool:
        """Only as far as this watcher's own flags go, and only if it has a part in the faulty world."""
        verdict = ruling.verdict
        if verdict is None or not ruling.should_end or not (verdict.proven or self._kill_after < math.inf):
            return False
        return bool(self._parts_of(ruling.rendezvous)) or self._has_a_culprit(verdict)

    def _should_end(self, case: Case, now: float) -> bool:
        processes = [seat.process for seat in case.seats.values()]
        gone = [process.gone_at for process in processes]
        gone_at = None if None in gone else max(filter(None, gone), default=now)
        restarts_left = any(process.info.restarts_left for process in processes)
        return policy.should_end(case.attempt, now, self._kill_after, gone_at=gone_at, restarts_left=restarts_left)

    def _warn_of_lacks(self, now: float) -> None:
        """Not at once: a launcher may import the framework in a Python of its own."""
        if not self.watchdog.cases and self.watchdog.roster.has_blind_spots:
            self._lacks_since = self._lacks_since or now
            if now - self._lacks_since >= self._options.timings.missing_adapter_after:
                self._lacks_since = float("inf")
                for lack in self.watchdog.roster.lacks():
                    self._voice.warn(f"no rank has attached. {install_hint(*lack)}")

    def _publish(self, case: Case, *, final: bool, on_top: bool = False) -> Verdict:
        assert case.attempt.finding
        if on_top:
            self._on_top = case
        finding = self._stamp(case.attempt.finding, (), final=final)
        self._archive.put(case, finding, on_top=on_top)
        return finding.verdict

    def _stamp(self, finding: Finding, notes: tuple[str, ...], *, final: bool) -> Finding:
        coverage = finding.verdict.coverage
        if self._failure and not finding.verdict.is_fault:
            unknown = replace(finding.verdict, cause="unknown", summary="a fault cannot be ruled out")
            finding = replace(finding, verdict=unknown)
        own = self._notes(is_short=coverage.seen < coverage.expected or not coverage.seen)
        return finding.stamped("", (*notes, *own, *self._courier.notes), final=final)

    def _notes(self, *, is_short: bool) -> tuple[str, ...]:
        """`is_short` of ranks, for which a missing adapter may be the reason."""
        roster = self.watchdog.roster
        hints = [install_hint(*lack) for lack in roster.lacks()] if is_short else []
        return (*hints, *roster.warnings(), *filter(None, [self._failure]))
