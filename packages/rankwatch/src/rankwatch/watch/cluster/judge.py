"""The watcher that judges: from the nodes' reports to stored verdicts, and to a ruling for the board."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from rankwatch.diagnose.gc_pause import gc_paused
from rankwatch.plugins import Plugins
from rankwatch.verdict import Verdict
from rankwatch.watch import policy
from rankwatch.watch.cluster.attempts import SharedWorld, SharedWorlds
from rankwatch.watch.cluster.collector import Node
from rankwatch.watch.cluster.hearing import Hearing
from rankwatch.watch.cluster.messages import Ruling
from rankwatch.watch.storage import stored
from rankwatch.watch.storage.archive import Archive
from rankwatch.watch.storage.folder import ATTEMPTS, UnreadableError
from rankwatch.watch.timings import Timings

_SETTLING = 3.0
_MOST_LISTED = 512
_MOST_NOTES = 8


class Judge:
    """`earlier` is the last ruling of the judge before it. `is_own` says whether a verdict is on its watcher's job."""

    def __init__(
        self,
        earlier: Ruling,
        archive: Archive,
        plugins: Plugins,
        stall_after: float,
        announce: Callable[[Verdict], None],
        is_own: Callable[[str, Verdict], bool] = lambda _rendezvous, _verdict: True,
        timings: Timings | None = None,
    ) -> None:
        self.ruling = earlier
        self.verdict: Verdict | None = None
        """The whole of the ruling's."""
        self._earlier = earlier
        self._timings = timings or Timings()
        self._archive = archive
        self._plugins = plugins
        self._stall_after = stall_after
        self._announce = announce
        self._is_own = is_own
        self._worlds = SharedWorlds()
        self._hearings: dict[SharedWorld, Hearing] = {}
        self._on_top: Hearing | None = None
        self._is_superseded = False
        self._notes: tuple[str, ...] = ()

    @gc_paused()
    def consider(
        self, nodes: Sequence[Node], now: float, patience: float, notes: Sequence[str] = (), *, last: bool = False
    ) -> None:
        """`last`: this judge is leaving. The verdict is final if no other watcher is left."""
        self._worlds.sort(nodes)
        self._notes = tuple(dict.fromkeys((*notes, *(note for node in nodes for note in node.summary.notes))))[
            :_MOST_NOTES
        ]
        is_over = last and all(node.summary.has_ended or node.is_silent for node in nodes)
        hearings = [self._hearing(world, now) for world in self._worlds.all if _is_a_job(world)]
        has_looked = {}
        for hearing in hearings:
            if not hearing.is_closed:
                closes = hearing is not hearings[-1] and now > hearing.world.over_at + _SETTLING
                has_looked[hearing] = hearing.hear(now, patience, last=last or closes)
                hearing.is_closed = closes
        if not hearings:
            if self._hearings:  # one watcher has turned out to see all of it
                self.ruling, self.verdict = Ruling(), None
            return
        faults = (one for one in hearings if one.attempt.verdict.is_fault and not _is_superseded(one, hearings, nodes))
        current = next(faults, hearings[-1])
        self._is_superseded = _is_superseded(current, hearings, nodes)
        for hearing, is_routine in has_looked.items():
            if hearing is not current:
                self._publish(hearing, now, is_due=hearing.is_closed or last, final=hearing.is_closed or is_over)
            elif is_routine and not last and not hearing.attempt.is_pending and self._on_top in (None, hearing):
                self._keep_evidence(hearing, nodes)
        for hearing in hearings[:-2]:  # the last may yet turn out to be one node's, and leave the one before current
            if hearing.is_closed and hearing is not current:
                hearing.release()
                self._worlds.forget(hearing.world)
        earlier = [one for one in self._hearings.values() if last and one is not current and one.attempt.announced]
        earlier = [one for one in earlier if one.attempt.verdict.is_fault]
        told = [f"attempt {self._archive.name_of(one)}: {one.attempt.verdict.summary}" for one in earlier[-3:]]
        takes_over = self._on_top not in (None, current) and not current.attempt.is_pending
        self._publish(current, now, is_due=last or takes_over, final=is_over, on_top=True, notes=told, aloud=not last)
        self._rule(current, hearings, nodes, now)

    def _hearing(self, world: SharedWorld, now: float) -> Hearing:
        if world not in self._hearings:
            hearing = self._hearings[world] = Hearing(world, self._plugins, self._stall_after, now, self._timings)
            for watcher, number, name in self._earlier.names:
                if watcher in world.witnesses and world.witnesses[watcher].part.number == number:
                    world.first = (watcher, number)
                    self._take_over(hearing, name, now)
        return self._hearings[world]

    def _take_over(self, hearing: Hearing, name: str, now: float) -> None:
        """The evidence for the last judge's verdict may be gone from the journals."""
        self._archive.names[hearing] = name
        with contextlib.suppress(UnreadableError, OSError):
            finding = stored.finding_of(self._archive.path / ATTEMPTS / name, self._plugins)
            if finding.verdict.is_fault:
                attempt = hearing.attempt
                attempt.finding, attempt.announced, attempt.stands_since = finding, finding.verdict, now
                if hearing.world.first == self._earlier.attempt:
                    self._on_top, self.verdict = hearing, finding.verdict
                    hearing.ended_at = self._earlier.live_at if self._earlier.should_end else None

    def _publish(
        self,
        hearing: Hearing,
        now: float,
        *,
        is_due: bool,
        final: bool,
        on_top: bool = False,
        notes: Sequence[str] = (),
        aloud: bool = True,
    ) -> None:
        attempt = hearing.attempt
        news = attempt.has_news(now)
        if attempt.finding and (news or is_due):
            finding = attempt.finding.stamped("", (*notes, *self._notes), final=final)
            self._archive.put(hearing, finding, on_top=on_top and not self._is_superseded)
            attempt.announced = finding.verdict
            if on_top:
                self._on_top, self.verdict = hearing, finding.verdict
            if news and aloud and self._is_own(hearing.world.rendezvous, finding.verdict):
                self._archive.catch_up()
                self._announce(finding.verdict)

    def _keep_evidence(self, hearing: Hearing, nodes: Sequence[Node]) -> None:
        """verdict.json appears with a fault, or when a watcher's command has ended."""
        if (finding := hearing.attempt.finding) and not finding.verdict.is_fault:
            finding = finding.stamped("", self._notes, final=False)
            is_wanted = self._on_top is not None or any(node.summary.has_ended for node in nodes)
            self._archive.put(hearing, finding, on_top=not self._is_superseded, with_reports=is_wanted)
            if is_wanted:
                self._on_top, self.verdict = hearing, finding.verdict

    def _rule(self, current: Hearing, hearings: Sequence[Hearing], nodes: Sequence[Node], now: float) -> None:
        attempt, members = current.attempt, current.world.members
        kill_afters = [node.summary.kill_after for node in nodes if node.summary.kill_after is not None]
        if kill_afters and attempt.announced and not attempt.is_pending and current.ended_at is None:
            gone = [
                one.part.gone_at and one.part.gone_at + one.node.offset for one in members if not one.node.is_silent
            ]
            gone_at = None if None in gone else max(filter(None, gone), default=now)
            restarts = any(one.part.restarts_left for one in members)
            if policy.should_end(attempt, now, min(kill_afters), gone_at=gone_at, restarts_left=restarts):
                current.ended_at = now
        names = self._archive.names
        self.ruling = Ruling(
            current.world.first,
            _brief(self.verdict) if self.verdict and self._on_top is current else None,
            _brief(attempt.suspicion.verdict) if attempt.suspicion else None,
            min(now, current.world.over_at, current.ended_at or math.inf),
            attempt.has_waiting_ranks and not self._is_superseded,
            current.ended_at is not None and not self._is_superseded,
            any(one.wants_parcels for one in hearings if not one.is_closed),
            max(one.round for one in hearings),
            current.inquiry,
            tuple((*one.world.first, names[one]) for one in [*self._hearings.values()][-8:] if one in names),
            self._is_superseded,
            current.world.rendezvous,
            not self._is_own(current.world.rendezvous, attempt.verdict),
        )


def _is_a_job(world: SharedWorld) -> bool:
    """Ranks that never joined anything are one only if their command has failed with them."""
    ended = (one for one in world.witnesses.values() if one.node.summary.has_ended)
    return bool(world.rendezvous) or any(
        one.part.is_falling and one.part in one.node.summary.parts[-1:] for one in ended
    )


def _is_superseded(hearing: Hearing, hearings: Sequence[Hearing], nodes: Sequence[Node]) -> bool:
    """Wrong numbers live on in processes that join a new world without having noticed a thing."""
    world = hearing.world
    if world.over_at == math.inf:
        return False
    starts = [later.world.began_at for later in hearings[hearings.index(hearing) + 1 :]]
    starts += (
        part.began_at + node.offset for node in nodes for part in node.summary.parts if world.gave_way_to(node, part)
    )
    youngest = max(one.began_at for one in world.witnesses.values())
    return any(hearing.attempt.is_falling or start > youngest for start in starts)


def _brief(verdict: Verdict) -> Verdict:
    """Every node reads it twice a second."""
    if verdict.coverage.expected <= _MOST_LISTED:
        return verdict
    lists = {"culprits": verdict.culprits[:64], "processes": verdict.processes[:4], "hosts": verdict.hosts[:4]}
    return replace(verdict, waiting=(), calls=(), stragglers=verdict.stragglers[:4], **lists)  # type: ignore[arg-type]
