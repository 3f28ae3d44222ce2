"""The worlds that this node's processes form."""

from __future__ import annotations

import time
from collections.abc import Sequence

from rankwatch.verdict import Verdict
from rankwatch.watch.evidence import Evidence, Finding, judge_journals
from rankwatch.watch.local import worlds
from rankwatch.watch.local.host import LocalHost
from rankwatch.watch.local.view import LocalView
from rankwatch.watch.local.worlds import LocalWorlds
from rankwatch.watch.snapshot_source import SnapshotSource


class LocalSource(SnapshotSource[LocalView]):
    """The snapshot source on this node's journals. It needs no shared file."""

    def __init__(self, host: LocalHost) -> None:
        self.host = host
        self.views: list[LocalView] = []
        """One for each world so far. The list is replaced and never changed, so any thread may read it."""
        self._table = host.table
        self._worlds = LocalWorlds()
        self._open: list[LocalView] = []
        self._is_last = False

    def refresh(self, now: float, *, last: bool) -> list[LocalView]:
        """Read the journals, sort the processes into worlds, and return those that have a rank."""
        self._is_last = last
        self.host.check_for_suspension(now)
        table, processes = self._table, self._table.processes.values()
        table.poll(set(processes) if last else {process for view in self._open for process in view.processes})
        self._worlds.place(processes)
        failed = worlds.failed_before_init(processes) if last and not table.has_unrecorded else None
        if failed and all(failed.began_at > other.began_at for other in self._worlds.all):
            self._worlds.all.append(failed)
        new = [LocalView(world, self.host) for world in self._worlds.all[len(self.views) :]]
        self.views, self._open = self.views + new, self._open + new
        questions = table.questions()
        for view in self._open:
            late = {} if table.has_unrecorded else worlds.expected_ranks(view.world, processes)
            view.ranks = dict(sorted({**late, **view.world.ranks}.items()))
            journals = {rank.process.reader.name for rank in view.ranks.values() if not rank.moved_on}
            view.questions = [question for question in questions if question.journal in journals]
        return [view for view in self.views if view.world.ranks]

    def is_over(self, view: LocalView, now: float) -> bool:
        """Return whether each rank has ended or joined a later world. Only the journals' owner closes worlds."""
        may_close = self._table.is_owned and not self._is_last
        return may_close and all(rank.moved_on or rank.process.settled for rank in view.ranks.values())

    def close(self, views: Sequence[LocalView]) -> None:
        """Free the journals that only these worlds needed."""
        self._open = [view for view in self._open if view not in views]
        needed = {process for view in self._open for process in view.processes}
        for process in {process for view in views for process in view.world.processes if process.settled} - needed:
            self._table.release(process)
        self.host.note_activity()

    def is_superseded(self, view: LocalView, *, is_failing: bool) -> bool:
        """Return whether its ranks have left it, and either failed and moved on or were replaced by new processes."""
        later = [other.world for other in self.views[self.views.index(view) + 1 :] if other.world.ranks]
        if not later or not all(rank.left for rank in view.ranks.values()):
            return False
        # Wrong numbers live on in processes that join a new world without having noticed a thing.
        if any(rank.moved_on for rank in view.ranks.values()):
            return is_failing
        starts = (min(process.info.started_at for process in world.processes) for world in later)
        return any(not any(process.alive_after(start) for process in view.processes) for start in starts)

    def may_release(self, view: LocalView, *, has_fault: bool) -> bool:
        """Return whether it has no fault. A fault may have to be stored later, if the leader is lost."""
        return not has_fault

    def nothing_seen(self) -> Finding:
        """Return the finding for a job in which no rank was seen."""
        return judge_journals(Evidence(0, (), time.monotonic(), self.host.stall_after), {}, {}, self.host.plugins)

    def unjoined(self, *, last: bool) -> LocalView | None:
        """Return a view of the latest launch's ranks while none has joined. Other nodes' may be waiting for them."""
        world = None if self._table.has_unrecorded else worlds.unjoined(self._table.processes.values())
        if world is None or any(view.world.ranks and view.world.began_at >= world.began_at for view in self.views):
            return None
        view = LocalView(world, self.host)
        view.ranks = world.ranks
        view.take_snapshot(time.monotonic(), last=last)
        return view

    def parts_of(self, rendezvous: str) -> list[LocalView]:
        """Return the worlds of this rendezvous that have ranks on other nodes too."""
        return [view for view in self.views if view.world.rendezvous == rendezvous and view.is_partial]

    def takes_part(self, rendezvous: str, verdict: Verdict) -> bool:
        """Return whether this node has ranks in a verdict's world, or one of its culprits."""
        own = {(process.info.host, process.info.pid) for process in self._table.processes.copy().values()}
        return bool(self.parts_of(rendezvous)) or any((one.host, one.pid) in own for one in verdict.processes)

    def is_own_job(self, rendezvous: str, verdict: Verdict) -> bool:
        """Return whether a verdict may be on this node's job. A node with no world of its own cannot tell."""
        return not any(view.world.rendezvous for view in self.views) or self.takes_part(rendezvous, verdict)
