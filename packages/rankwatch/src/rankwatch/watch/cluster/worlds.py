"""Sorting the nodes' parts into worlds. A restart may use the same port, so parts must also have lived together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rankwatch.watch.cluster.collector import Node
from rankwatch.watch.cluster.messages import NodeDump, Part

PartKey = tuple[str, int]
"""A watcher's name, and its number for a part."""

_CLOCK_SLACK = 1.0
"""How far apart two nodes' times may be for one instant."""


@dataclass(eq=False)
class NodePart:
    """The latest on one node's part of a world. Its times are on the run's clock."""

    node: Node
    part: Part
    dump: NodeDump | None = None
    dump_offset: float = 0.0
    """The node's offset when the dump arrived. It stays, as the dump is decoded only once."""

    @property
    def key(self) -> PartKey:
        """Its watcher's name, and that watcher's number for the part."""
        return self.node.name, self.part.number

    @property
    def began_at(self) -> float:
        """When its first process started."""
        return self.part.began_at + self.node.offset

    @property
    def now(self) -> float:
        """The instant that it describes."""
        return self.part.now + self.node.offset

    @property
    def has_stopped(self) -> bool:
        """Whether nothing more is to be expected of it."""
        return self.node.is_silent or self.node.heartbeat.has_ended or self.part not in self.node.heartbeat.parts

    @property
    def over_at(self) -> float:
        """When its ranks left the world, or it stopped. Infinite until then."""
        if self.part.left_at is not None:
            return self.part.left_at + self.node.offset
        return self.now if self.has_stopped else math.inf

    def has_met(self, other: NodePart) -> bool:
        """Return whether both were seen in their worlds at once."""
        joined_at = max(one.part.joined_at + one.node.offset for one in (self, other))
        return min(self.now, self.over_at, other.now, other.over_at) > joined_at + _CLOCK_SLACK

    def update(self, node: Node, part: Part) -> None:
        """Take a node's newer messages."""
        self.node, self.part = node, part
        if (dump := node.dumps.get(part.number)) is not self.dump and dump:
            self.dump, self.dump_offset = dump, node.offset


@dataclass(eq=False)
class ClusterWorld:
    """The parts of one world, from all its nodes."""

    size: int
    program: str
    nodes: dict[str, NodePart] = field(default_factory=dict)
    """By watcher."""
    first: PartKey = ("", 0)
    rendezvous: str = ""
    has_communicated: bool = False
    over_at: float = -math.inf
    began_at: float = math.inf
    ordinal: int | None = None
    not_before: float = -math.inf
    """For its place among the worlds, where some of its processes were in an earlier one's start too."""
    _by_rank: dict[int, NodePart] = field(default_factory=dict)

    @property
    def members(self) -> list[NodePart]:
        """The parts that count. Once calls have gone through, a process that merely looks like a rank is none."""
        return [one for one in self.nodes.values() if one.part.rendezvous or not self.has_communicated]

    def admits(self, new: NodePart) -> bool:
        """Return whether a part can belong to this world."""
        part = new.part
        is_taken = new.node.name in self.nodes or self._holders(new) != self._displaced_by(new)
        if part.size != self.size or is_taken:
            return False
        if part.rendezvous and self.rendezvous:
            together = new.began_at < self.over_at + _CLOCK_SLACK and self.began_at < new.over_at + _CLOCK_SLACK
            return part.rendezvous == self.rendezvous and together
        return part.program == self.program and not (self.has_communicated or part.has_communicated)

    def replaced_by(self, new: NodePart) -> list[NodePart]:
        """Return the parts that held the ranks of `new` and ended before they met the others, who may still wait."""
        if (new.part.rendezvous, new.part.size) != (self.rendezvous, self.size) or not self.rendezvous:
            return []
        held = list(self._holders(new))
        return held if all(one.over_at < math.inf and not one.part.has_communicated for one in held) else []

    def gave_way_to(self, node: Node, part: Part) -> bool:
        """Return whether a part is a later world on one node, as when an elastic job shrinks."""
        own = self.nodes.get(node.name)
        is_later = part.joined_at + node.offset >= (own.over_at if own else self.over_at - _CLOCK_SLACK)
        return part.is_whole and bool(part.rendezvous) and is_later

    def add(self, new: NodePart) -> None:
        """Add a part, and drop those that it displaces. They are placed again with their next heartbeat."""
        if displaced := self._displaced_by(new):
            self.refresh([one for one in self.nodes.values() if one not in displaced])
        self.nodes[new.node.name] = new
        self.first = self.first if self.first[0] else new.key
        self.rendezvous = self.rendezvous or new.part.rendezvous
        self.ordinal = new.part.ordinal if self.ordinal is None and new.part.rendezvous else self.ordinal
        self.has_communicated |= new.part.has_communicated
        self.began_at, self.over_at = min(self.began_at, new.began_at), max(self.over_at, new.over_at)
        self._by_rank.update((status.rank, new) for status in new.part.ranks)

    def refresh(self, kept: Iterable[NodePart]) -> None:
        """Keep only these parts, and work out the world's ranks and end anew."""
        self.nodes, self._by_rank, self.over_at = {}, {}, -math.inf
        for view in kept:
            self.add(view)
        if all(one.key != self.first for one in self.nodes.values()):  # the next leader must be able to find it
            self.first = next((one.key for one in self.nodes.values()), ("", 0))

    def _holders(self, new: NodePart) -> set[NodePart]:
        return {self._by_rank[status.rank] for status in new.part.ranks if status.rank in self._by_rank}

    def _displaced_by(self, new: NodePart) -> set[NodePart]:
        """Live processes that have joined nothing, in the place of ranks that have: they are another job's."""
        if not new.part.rendezvous or new.part.rendezvous != self.rendezvous:
            return set()
        unjoined = (one for one in self._holders(new) if not one.part.rendezvous)
        return {one for one in unjoined if one.over_at == math.inf and not one.part.is_failing}


class ClusterWorlds:
    """All worlds that span several nodes, oldest first."""

    def __init__(self) -> None:
        self.all: list[ClusterWorld] = []
        self._views: dict[PartKey, NodePart] = {}
        self._doubtful: list[NodePart] = []
        self._forgotten: set[PartKey] = set()

    def place(self, nodes: Iterable[Node]) -> None:
        """Take the nodes' latest messages, and put each new part into its world."""
        new, by_name = self._doubtful, {node.name: node for node in nodes}
        forgotten = set()
        for view in self._views.values():
            view.node = by_name.get(view.node.name, view.node)
        for node in by_name.values():
            for part in node.heartbeat.parts:
                if (key := (node.name, part.number)) in self._forgotten:
                    forgotten.add(key)
                elif key not in self._views and not part.is_whole:
                    new.append(self._views.setdefault(key, NodePart(node, part)))
                if key in self._views:
                    self._views[key].update(node, part)
        for world in self.all:
            world.refresh([one for one in world.nodes.values() if _belongs(one)])
        self.all = [world for world in self.all if world.nodes]
        new = sorted(filter(_belongs, new), key=lambda one: (one.part.number, one.began_at))
        self._doubtful = [view for view in new if not self._try_to_place(view)]
        self.all.sort(key=lambda world: max(world.began_at, world.not_before))
        kept = (*self._doubtful, *(one for world in self.all for one in world.nodes.values()))
        self._views, self._forgotten = {one.key: one for one in kept}, forgotten

    def forget(self, world: ClusterWorld) -> None:
        """Drop a world, and pass over its parts from now on."""
        self._forgotten.update(one.key for one in world.nodes.values())
        world.nodes = {}

    def _try_to_place(self, new: NodePart) -> bool:
        """False while it is too soon to say. Processes count their worlds alike, unless one has been replaced."""
        part = new.part
        fitting = [world for world in reversed(self.all) if world.admits(new)]
        fitting.sort(key=lambda world: bool(part.rendezvous) and not world.rendezvous)
        alike = (world for world in fitting if not part.rendezvous or world.ordinal in (None, part.ordinal))
        met = (world for world in fitting if any(map(new.has_met, world.nodes.values())))
        if world := next(alike, None) or next(met, None):
            world.add(new)
            return True
        restarted = {world: held for world in self.all if (held := world.replaced_by(new))}
        for world, held in restarted.items():
            others = [one for one in world.nodes.values() if one not in held and one.node.name != new.node.name]
            if part.has_communicated and any(map(new.has_met, others)):
                world.refresh([one for one in world.nodes.values() if one not in others])
                self._open([new, *others], not_before=max(world.began_at, world.not_before))
                return True
        if any(world.over_at == new.over_at == math.inf for world in (*fitting, *restarted)):
            return False
        self._open([new])
        return True

    def _open(self, nodes: Sequence[NodePart], not_before: float = -math.inf) -> None:
        self.all.append(ClusterWorld(nodes[0].part.size, nodes[0].part.program, not_before=not_before))
        self.all[-1].refresh(nodes)


def _belongs(view: NodePart) -> bool:
    """Processes that had joined nothing give way to their world, unless they have failed."""
    part = view.part
    return not part.is_whole and bool(part.rendezvous or part.is_failing or part in view.node.heartbeat.parts)
