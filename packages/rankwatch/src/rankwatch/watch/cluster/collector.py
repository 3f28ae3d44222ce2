"""Reading every watcher's summary and parcels, and noticing who has fallen silent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from rankwatch.exchange import Exchange
from rankwatch.watch.cluster import messages
from rankwatch.watch.cluster.messages import Damaged, Parcel, Summary

T = TypeVar("T")

LEAST_PATIENCE = 2.5
_MOST_PATIENCE = 120.0
_MOST_NOTES = 5


@dataclass(frozen=True)
class Node:
    name: str
    summary: Summary
    offset: float
    heard_at: float
    """On the run's clock."""
    is_silent: bool = False
    parcels: Mapping[int, Parcel] = field(default_factory=dict)


def stretch(patience: float, gap: float) -> float:
    """Someone was quiet for `gap`, and alive. On this file system that is no silence."""
    return max(patience, min(2.5 * gap, _MOST_PATIENCE))


class Collector:
    def __init__(self, exchange: Exchange, run: int) -> None:
        self.nodes: dict[str, Node] = {}
        self.patience = LEAST_PATIENCE
        self._exchange = exchange
        self._run = run
        self._bad: dict[str, str] = {}
        self._lasting: dict[str, str] = {}

    @property
    def damage(self) -> tuple[str, ...]:
        """Each file that was passed over. One that is being replaced may fail to read once, and is not named."""
        found = [f"exchange/{name} {what}, and was passed over" for name, what in sorted(self._lasting.items())]
        more = len(found) - _MOST_NOTES
        return (*found[:_MOST_NOTES], *[f"and {more} more files of the exchange"] * (more > 0))

    def collect(self, now: float, *, with_parcels: bool = True) -> list[Node]:
        """`now` is from before the reading, so that a reader's own delay is no one's silence."""
        earlier, self._bad = self._bad, {}
        for name in {*self._exchange.names(f"{self._run}/nodes/"), *self.nodes}:
            node = self.nodes.get(name)
            if not (node and node.summary.has_ended):
                node = self._hear(name, node, now)
            if node:
                self.nodes[name] = self._with_parcels(node) if with_parcels else node
        self._lasting = {name: what for name, what in self._bad.items() if name in earlier or "cannot" not in what}
        self.patience = max(self.patience, 4 * messages.period(len(self.nodes)))
        # Each estimate is short by a message's delay, so of one clock's the largest is the best.
        offsets: dict[str, float] = {}
        for node in self.nodes.values():
            offsets[node.summary.clock] = max(node.summary.offset, offsets.get(node.summary.clock, node.summary.offset))
        return [
            replace(
                node,
                offset=offsets[node.summary.clock],
                is_silent=not node.summary.has_ended and now - node.heard_at > self.patience,
            )
            for _, node in sorted(self.nodes.items())
        ]

    def _hear(self, name: str, node: Node | None, now: float) -> Node | None:
        summary = self._read(f"{self._run}/nodes/{name}", Summary)
        if summary is None or (node and summary.sent_at <= node.summary.sent_at):
            return node
        if node is None:
            return Node(name, summary, summary.offset, min(now, summary.sent_at + summary.offset))
        self.patience = stretch(self.patience, now - node.heard_at)
        return replace(node, summary=summary, heard_at=now)

    def _with_parcels(self, node: Node) -> Node:
        parcels = {}
        for part in node.summary.parts:
            held = node.parcels.get(part.number)
            if part.parcel > (held.serial if held else 0):
                fresh = self._read(f"{self._run}/parcels/{node.name}-{part.number}", Parcel)
                held = fresh if fresh and (held is None or fresh.serial > held.serial) else held
            if held:
                parcels[part.number] = held
        return replace(node, parcels=parcels)

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            return messages.read(self._exchange, name, kind)
        except Damaged as error:
            self._bad[name] = str(error)
        except OSError as error:  # on NFS, a file that is replaced while it is open
            self._bad[name] = f"cannot be read ({error.strerror})"
        return None
