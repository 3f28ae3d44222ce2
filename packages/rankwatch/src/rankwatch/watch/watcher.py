"""The watcher's thread: tick the watchdog, publish what it finds, and decide whether the job should end."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from rankwatch.hookspecs import Report
from rankwatch.plugins import Plugins
from rankwatch.verdict import Verdict
from rankwatch.watch import policy
from rankwatch.watch.environment import install_hint
from rankwatch.watch.evidence import Finding
from rankwatch.watch.folder import Run, RunFolder
from rankwatch.watch.roster import Roster
from rankwatch.watch.watchdog import Case, Watchdog

_PERIOD = 0.25
_LONGEST_PERIOD = 0.75
_DUTY = 0.02
_LACKS_PATIENCE = 20.0


@dataclass(frozen=True)
class Options:
    folder: Path
    stall_after: float = 60.0
    kill: bool = False
    kill_after: float | None = None


@dataclass(frozen=True)
class Voice:
    """How the watcher speaks to the user."""

    warn: Callable[[str], None]
    announce: Callable[[Verdict], None]


class Watcher:
    def __init__(self, options: Options, spool: Path | None, plugins: Plugins, voice: Voice) -> None:
        self.wants_end = False
        self.is_hung = False
        """A proven fault has ranks waiting."""
        self.watchdog = Watchdog(Roster(spool, owned=True), plugins, options.stall_after)
        self._options = options
        self._plugins = plugins
        self._voice = voice
        self._folder = RunFolder(options.folder)
        self._run = Run(spool=str(spool or ""), stall_after=options.stall_after)
        self._on_top: Case | None = None
        self._lacks_since: float | None = None
        self._failure = ""
        self._has_warned_of_disk = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._on_disk(lambda: self._folder.open(self._run))

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> Verdict:
        """Take a last look, and store the final verdicts."""
        self._stopping.set()
        self._thread.join(30)
        if not self._thread.is_alive():
            self._guarded(lambda: self.watchdog.tick(last=True))
        self._run = replace(self._run, spool="")
        current = self.watchdog.current()
        earlier = []
        for case in self.watchdog.cases:
            if case is not current and case.attempt.finding and case.world.seats:
                verdict = case.attempt.finding.verdict
                if not case.closed:
                    self._publish(case, final=True)
                earlier += [f"attempt {case.name}: {verdict.summary}"] if verdict.is_fault else []
        if current:
            return self._publish(current, final=True, on_top=True, notes=tuple(earlier[-3:]))
        return self._store(self.watchdog.nothing_seen(), self._new_attempt(), (), final=True, on_top=True)

    def _loop(self) -> None:
        pause = _PERIOD
        while not self._stopping.wait(pause) and not self._failure:
            before = time.thread_time()
            self._guarded(self._tick)
            pause = min(max(_PERIOD, (time.thread_time() - before) / _DUTY), _LONGEST_PERIOD)
            if any(case.attempt.is_pending and not case.closed for case in self.watchdog.cases):
                pause = _PERIOD

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not self._failure:
                self._failure = f"the watcher stopped on {type(error).__name__}: {error}"
                self._voice.warn(f"{self._failure}; the job runs on unwatched")

    def _tick(self) -> None:
        self.watchdog.tick()
        closed, current, now = self.watchdog.close_finished(), self.watchdog.current(), time.monotonic()
        for case in self.watchdog.cases:
            finding, news = case.attempt.finding, case.attempt.has_news(now)
            takes_over = case is current and self._on_top not in (None, case) and not case.attempt.is_pending
            if finding and case.world.seats and (news or takes_over or case in closed):
                verdict = self._publish(case, final=case.closed, on_top=case is current)
                if news:
                    case.attempt.announced = verdict
                    self._voice.announce(verdict)
            if finding and case.closed and case is not current and not finding.verdict.is_fault:
                case.attempt.finding = replace(finding, journals={})
        live = [
            case for case in self.watchdog.cases if case.attempt.announced and not self.watchdog.is_superseded(case)
        ]
        self.is_hung = any(case.attempt.is_hung for case in live)
        if self._options.kill and any(policy.should_end(case, now, self._options.kill_after) for case in live):
            self.wants_end = True
        self._warn_of_lacks(now)

    def _warn_of_lacks(self, now: float) -> None:
        """Not at once: a launcher may import the framework in a Python of its own."""
        if not self.watchdog.cases and self.watchdog.roster.has_blind_spots:
            self._lacks_since = self._lacks_since or now
            if now - self._lacks_since >= _LACKS_PATIENCE:
                self._lacks_since = float("inf")
                for lack in self.watchdog.roster.lacks():
                    self._voice.warn(f"no rank has attached. {install_hint(*lack)}")

    def _publish(self, case: Case, *, final: bool, on_top: bool = False, notes: tuple[str, ...] = ()) -> Verdict:
        assert case.attempt.finding
        case.name = case.name or self._new_attempt()
        if on_top:
            self._on_top = case
        return self._store(case.attempt.finding, case.name, notes, final=final, on_top=on_top)

    def _store(self, finding: Finding, name: str, notes: tuple[str, ...], *, final: bool, on_top: bool) -> Verdict:
        coverage, roster = finding.verdict.coverage, self.watchdog.roster
        lacks = roster.lacks() if coverage.seen < coverage.expected or not coverage.seen else []
        notes = (*notes, *(install_hint(*lack) for lack in lacks), *roster.warnings(), *filter(None, [self._failure]))
        finding = finding.stamped(name, notes, final=final)
        reports = self._plugins.call(
            "rankwatch_report", expect=Report, verdict=finding.verdict, snapshot=finding.snapshot
        )
        self._on_disk(
            lambda: self._folder.store(finding, reports, replace(self._run, attempt=name) if on_top else None)
        )
        if on_top:
            self._plugins.call("rankwatch_verdict", verdict=finding.verdict, folder=self._folder.path)
        return finding.verdict

    def _new_attempt(self) -> str:
        names: list[str] = []
        self._on_disk(lambda: names.append(self._folder.new_attempt()))
        return names[0] if names else "0"

    def _on_disk(self, action: Callable[[], None]) -> None:
        try:
            action()
        except OSError as error:
            if not self._has_warned_of_disk:
                self._has_warned_of_disk = True
                self._voice.warn(f"cannot write to {self._folder.path} ({error.strerror}); verdicts are still printed")
