"""Sorting the nodes' parts into attempts. A restart may use the same port, so parts must also have lived together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from rankwatch.watch.cluster.collector import Node
from rankwatch.watch.cluster.messages import Parcel, Part

Key = tuple[str, int]
"""A watcher's name, and its number for a part."""

_SLACK = 1.0
"""Of the nodes' clocks."""


@dataclass(eq=False)
class Witness:
    """The latest on one part. Its times are on the run's clock."""

    node: Node
    part: Part
    parcel: Parcel | None = None
    parcel_offset: float = 0.0
    """It stays as the parcel was decoded with."""

    @property
    def key(self) -> Key:
        return self.node.name, self.part.number

    @property
    def began_at(self) -> float:
        return self.part.began_at + self.node.offset

    @property
    def now(self) -> float:
        return self.part.now + self.node.offset

    @property
    def has_stopped(self) -> bool:
        """Nothing more is to be expected of it."""
        return self.node.is_silent or self.node.summary.has_ended or self.part not in self.node.summary.parts

    @property
    def over_at(self) -> float:
        if self.part.left_at is not None:
            return self.part.left_at + self.node.offset
        return self.now if self.has_stopped else math.inf

    def has_met(self, other: Witness) -> bool:
        """Both were seen in their worlds at once."""
        joined_at = max(one.part.joined_at + one.node.offset for one in (self, other))
        return min(self.now, self.over_at, other.now, other.over_at) > joined_at + _SLACK

    def update(self, node: Node, part: Part) -> None:
        self.node, self.part = node, part
        if (parcel := node.parcels.get(part.number)) is not self.parcel and parcel:
            self.parcel, self.parcel_offset = parcel, node.offset


@dataclass(eq=False)
class SharedWorld:
    size: int
    program: str
    witnesses: dict[str, Witness] = field(default_factory=dict)
    """By watcher."""
    first: Key = ("", 0)
    rendezvous: str = ""
    has_communicated: bool = False
    over_at: float = -math.inf
    began_at: float = math.inf
    ordinal: int | None = None
    not_before: float = -math.inf
    """For its place among the worlds, where some of its processes were in an earlier one's start too."""
    _ranks: set[int] = field(default_factory=set)

    @property
    def members(self) -> list[Witness]:
        """Once calls have gone through, a process that merely looks like a rank is none."""
        return [one for one in self.witnesses.values() if one.part.rendezvous or not self.has_communicated]

    def admits(self, new: Witness) -> bool:
        part = new.part
        is_taken = new.node.name in self.witnesses or any(brief.rank in self._ranks for brief in part.ranks)
        if part.size != self.size or is_taken:
            return False
        if part.rendezvous and self.rendezvous:
            together = new.began_at < self.over_at + _SLACK and self.began_at < new.over_at + _SLACK
            return part.rendezvous == self.rendezvous and together
        return part.program == self.program and not (self.has_communicated or part.has_communicated)

    def false_starts(self, new: Witness) -> list[Witness]:
        """Those that held the ranks of `new` and ended before they had met the others, who may still be waiting."""
        if (new.part.rendezvous, new.part.size) != (self.rendezvous, self.size) or not self.rendezvous:
            return []
        ranks = {brief.rank for brief in new.part.ranks}
        held = [one for one in self.witnesses.values() if any(brief.rank in ranks for brief in one.part.ranks)]
        return held if all(one.over_at < math.inf and not one.part.has_communicated for one in held) else []

    def gave_way_to(self, node: Node, part: Part) -> bool:
        """To a world on one node, as when an elastic job shrinks."""
        own = self.witnesses.get(node.name)
        is_later = part.joined_at + node.offset >= (own.over_at if own else self.over_at - _SLACK)
        return part.is_whole and bool(part.rendezvous) and is_later

    def add(self, new: Witness) -> None:
        self.witnesses[new.node.name] = new
        self.first = self.first if self.first[0] else new.key
        self.rendezvous = self.rendezvous or new.part.rendezvous
        self.ordinal = new.part.ordinal if self.ordinal is None and new.part.rendezvous else self.ordinal
        self.has_communicated |= new.part.has_communicated
        self.began_at, self.over_at = min(self.began_at, new.began_at), max(self.over_at, new.over_at)
        self._ranks.update(brief.rank for brief in new.part.ranks)

    def refresh(self, kept: Iterable[Witness]) -> None:
        self.witnesses, self._ranks, self.over_at = {}, set(), -math.inf
        for witness in kept:
            self.add(witness)
        if all(one.key != self.first for one in self.witnesses.values()):  # the next judge must be able to find it
            self.first = next((one.key for one in self.witnesses.values()), ("", 0))


class SharedWorlds:
    def __init__(self) -> None:
        self.all: list[SharedWorld] = []
        self._witnesses: dict[Key, Witness] = {}
        self._doubtful: list[Witness] = []
        self._forgotten: set[Key] = set()

    def sort(self, nodes: Iterable[Node]) -> None:
        new, by_name = self._doubtful, {node.name: node for node in nodes}
        forgotten = set()
        for witness in self._witnesses.values():
            witness.node = by_name.get(witness.node.name, witness.node)
        for node in by_name.values():
            for part in node.summary.parts:
                if (key := (node.name, part.number)) in self._forgotten:
                    forgotten.add(key)
                elif key not in self._witnesses and not part.is_whole:
                    new.append(self._witnesses.setdefault(key, Witness(node, part)))
                if key in self._witnesses:
                    self._witnesses[key].update(node, part)
        for world in self.all:
            world.refresh([one for one in world.witnesses.values() if _belongs(one)])
        self.all = [world for world in self.all if world.witnesses]
        new = sorted(filter(_belongs, new), key=lambda one: (one.part.number, one.began_at))
        self._doubtful = [witness for witness in new if not self._place(witness)]
        self.all.sort(key=lambda world: max(world.began_at, world.not_before))
        kept = (*self._doubtful, *(one for world in self.all for one in world.witnesses.values()))
        self._witnesses, self._forgotten = {one.key: one for one in kept}, forgotten

    def forget(self, world: SharedWorld) -> None:
        self._forgotten.update(one.key for one in world.witnesses.values())
        world.witnesses = {}

    def _place(self, new: Witness) -> bool:
        """False while it is too soon to say. Processes count their worlds alike, unless one has been replaced."""
        part = new.part
        fitting = [world for world in reversed(self.all) if world.admits(new)]
        alike = (world for world in fitting if not part.rendezvous or world.ordinal in (None, part.ordinal))
        met = (world for world in fitting if any(map(new.has_met, world.witnesses.values())))
        if home := next(alike, None) or next(met, None):
            home.add(new)
            return True
        restarted = {world: held for world in self.all if (held := world.false_starts(new))}
        for world, held in restarted.items():
            others = [one for one in world.witnesses.values() if one not in held and one.node.name != new.node.name]
            if part.has_communicated and any(map(new.has_met, others)):
                world.refresh([one for one in world.witnesses.values() if one not in others])
                self._open([new, *others], not_before=max(world.began_at, world.not_before))
                return True
        if any(world.over_at == new.over_at == math.inf for world in (*fitting, *restarted)):
            return False
        self._open([new])
        return True

    def _open(self, witnesses: Sequence[Witness], not_before: float = -math.inf) -> None:
        self.all.append(SharedWorld(witnesses[0].part.size, witnesses[0].part.program, not_before=not_before))
        self.all[-1].refresh(witnesses)


def _belongs(witness: Witness) -> bool:
    """Processes that had joined nothing give way to their world, unless they have failed."""
    part = witness.part
    return not part.is_whole and bool(part.rendezvous or part.is_falling or part in witness.node.summary.parts)
