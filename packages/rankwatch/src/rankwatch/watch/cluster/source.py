"""The worlds that the nodes' messages show."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rankwatch.plugins import Plugins
from rankwatch.watch.cluster.collector import Node
from rankwatch.watch.cluster.view import ClusterView
from rankwatch.watch.cluster.worlds import ClusterWorld, ClusterWorlds
from rankwatch.watch.snapshot_source import SnapshotSource
from rankwatch.watch.timings import WatchTimings


class ClusterSource(SnapshotSource[ClusterView]):
    """The snapshot source on all nodes' heartbeats and dumps. It shows the worlds that no one watcher sees whole."""

    def __init__(self, plugins: Plugins, timings: WatchTimings) -> None:
        self._plugins = plugins
        self._timings = timings
        self._nodes: Sequence[Node] = ()
        self._silent_after = timings.silent_after
        self._worlds = ClusterWorlds()
        self._views: dict[ClusterWorld, ClusterView] = {}
        self._shown: list[ClusterView] = []

    def receive(self, nodes: Sequence[Node], silent_after: float) -> None:
        """Take the nodes' latest messages, for the next refresh."""
        self._nodes, self._silent_after = nodes, silent_after

    def refresh(self, now: float, *, last: bool) -> list[ClusterView]:
        """Sort the nodes' parts into worlds, and return those that are jobs."""
        self._worlds.place(self._nodes)
        self._shown = [self._view_of(world, now) for world in self._worlds.all if _is_a_job(world)]
        for view in self._shown:
            view.silent_after, view.has_finished_round = self._silent_after, False
        return self._shown

    def is_over(self, view: ClusterView, now: float) -> bool:
        """Return whether all nodes have left a world, and their last messages have had time to arrive."""
        return now > view.world.over_at + self._timings.close_after

    def close(self, views: Sequence[ClusterView]) -> None:
        """Do nothing: the nodes free their own journals."""

    def is_superseded(self, view: ClusterView, *, is_failing: bool) -> bool:
        """Return whether a later world has begun, on many nodes or on one, after a failure or with new processes."""
        world = view.world
        if world.over_at == math.inf:
            return False
        starts = [later.world.began_at for later in self._shown[self._shown.index(view) + 1 :]]
        for node in self._nodes:
            starts += (part.began_at + node.offset for part in node.heartbeat.parts if world.gave_way_to(node, part))
        youngest = max(one.began_at for one in world.nodes.values())
        # Wrong numbers live on in processes that join a new world without having noticed a thing.
        return any(is_failing or start > youngest for start in starts)

    def may_release(self, view: ClusterView, *, has_fault: bool) -> bool:
        """Return whether two worlds follow it. The last may yet turn out to be one node's, and leave the one before."""
        return view in self._shown[:-2]

    def _view_of(self, world: ClusterWorld, now: float) -> ClusterView:
        if world not in self._views:
            self._views[world] = ClusterView(world, self._plugins, self._timings, now, self._worlds.forget)
        return self._views[world]


def _is_a_job(world: ClusterWorld) -> bool:
    """Ranks that never joined anything are one only if their command has failed with them."""
    ended = (one for one in world.nodes.values() if one.node.heartbeat.has_ended)
    return bool(world.rendezvous) or any(
        one.part.is_failing and one.part in one.node.heartbeat.parts[-1:] for one in ended
    )
