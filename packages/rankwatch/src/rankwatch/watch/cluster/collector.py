"""Reading every watcher's heartbeat and dumps, and noticing who has fallen silent."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from rankwatch.exchange import Exchange
from rankwatch.watch.cluster.codec import DamagedMessage
from rankwatch.watch.cluster.exchange import dump_name, heartbeat_name, read
from rankwatch.watch.cluster.messages import Heartbeat, NodeDump
from rankwatch.watch.timings import WatchTimings

T = TypeVar("T")

_MOST_NOTES = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """One watcher's latest messages."""

    name: str
    heartbeat: Heartbeat
    offset: float
    heard_at: float
    """On the run's clock."""
    is_silent: bool = False
    dumps: Mapping[int, NodeDump] = field(default_factory=dict)

    @property
    def has_latest_dumps(self) -> bool:
        """Whether each dump that its heartbeat names has arrived."""
        serials = {number: dump.serial for number, dump in self.dumps.items()}
        return all(part.dump_serial == serials.get(part.number, 0) for part in self.heartbeat.parts)


def stretch(silent_after: float, gap: float, timings: WatchTimings) -> float:
    """Return `silent_after`, grown to cover a `gap` in which someone was quiet and yet alive."""
    return max(silent_after, min(2.5 * gap, timings.longest_silent_after))


class Collector:
    """Reads all watchers' messages of one run, and keeps the latest of each."""

    def __init__(self, exchange: Exchange, run: int, timings: WatchTimings) -> None:
        self.nodes: dict[str, Node] = {}
        self.silent_after = timings.silent_after
        self._exchange = exchange
        self._run = run
        self._timings = timings
        self._silent: set[str] = set()
        self._bad: dict[str, str] = {}
        self._lasting: dict[str, str] = {}

    @property
    def damage(self) -> tuple[str, ...]:
        """A note on each file that was passed over. One that is being replaced may fail once, and is not named."""
        found = [f"exchange/{name} {what}, and was passed over" for name, what in sorted(self._lasting.items())]
        more = len(found) - _MOST_NOTES
        return (*found[:_MOST_NOTES], *[f"and {more} more files of the exchange"] * (more > 0))

    def collect(self, now: float, *, with_dumps: bool = True) -> list[Node]:
        """Read what is new, and return all nodes.

        `now` is from before the reading, so that a reader's own delay is no one's silence.
        """
        earlier, self._bad = self._bad, {}
        for name in {*self._exchange.names(heartbeat_name(self._run)), *self.nodes}:
            node = self.nodes.get(name)
            if not (node and node.heartbeat.has_ended):
                node = self._with_heartbeat(name, node, now)
            if node:
                self.nodes[name] = self._with_dumps(node) if with_dumps else node
        self._lasting = {name: what for name, what in self._bad.items() if name in earlier or "cannot" not in what}
        self.silent_after = max(self.silent_after, 4 * self._timings.heartbeat_period_of(len(self.nodes)))
        # Each estimate is short by a message's delay, so of one clock's the largest is the best.
        offsets: dict[str, float] = {}
        for heartbeat in (node.heartbeat for node in self.nodes.values()):
            offsets[heartbeat.clock] = max(heartbeat.offset, offsets.get(heartbeat.clock, heartbeat.offset))
        nodes = [
            replace(
                node,
                offset=offsets[node.heartbeat.clock],
                is_silent=not node.heartbeat.has_ended and now - node.heard_at > self.silent_after,
            )
            for _, node in sorted(self.nodes.items())
        ]
        if (silent := {node.name for node in nodes if node.is_silent}) != self._silent:
            self._silent = silent
            _log.debug("%d watchers are silent for over %.1f s: %s", len(silent), self.silent_after, sorted(silent)[:8])
        return nodes

    def _with_heartbeat(self, name: str, node: Node | None, now: float) -> Node | None:
        heartbeat = self._read(heartbeat_name(self._run, name), Heartbeat)
        if heartbeat is None or (node and heartbeat.sent_at <= node.heartbeat.sent_at):
            return node
        if node is None:
            _log.debug("first heartbeat of %s", name)
            return Node(name, heartbeat, heartbeat.offset, min(now, heartbeat.sent_at + heartbeat.offset))
        self.silent_after = stretch(self.silent_after, now - node.heard_at, self._timings)
        return replace(node, heartbeat=heartbeat, heard_at=now)

    def _with_dumps(self, node: Node) -> Node:
        dumps = {}
        for part in node.heartbeat.parts:
            held = node.dumps.get(part.number)
            if part.dump_serial > (held.serial if held else 0):
                fresh = self._read(dump_name(self._run, node.name, part.number), NodeDump)
                held = fresh if fresh and (held is None or fresh.serial > held.serial) else held
            if held:
                dumps[part.number] = held
        return replace(node, dumps=dumps)

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            return read(self._exchange, name, kind)
        except DamagedMessage as error:
            self._bad[name] = str(error)
        except OSError as error:  # on NFS, a file that is replaced while it is open
            self._bad[name] = f"cannot be read ({error.strerror})"
        return None
