"""Following a run through its watchers' summaries, without taking part."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rankwatch.exchange import Exchange
from rankwatch.overview import Line, Overview
from rankwatch.watch.cluster import messages
from rankwatch.watch.cluster.collector import Collector, Node
from rankwatch.watch.cluster.messages import Part
from rankwatch.watch.storage import folder, ownership
from rankwatch.watch.storage.folder import UnreadableError


@dataclass(frozen=True)
class _Headline:
    cause: str
    summary: str


class Onlooker:
    def __init__(self, exchange: Exchange, path: Path) -> None:
        self._exchange = exchange
        self._path = path
        self._run = 0
        self._collector = Collector(exchange, 0)
        self._offset = float("-inf")

    def look(self) -> Overview:
        if not (run := messages.latest_run(self._exchange)):
            what = "has no watcher's summaries; pass the --dir of `rankwatch run`"
            raise UnreadableError(f"{self._path} {what if self._path.exists() else 'does not exist'}")
        board = messages.board(self._exchange, run)
        if run != self._run:
            self._run, self._collector, self._offset = run, Collector(self._exchange, run), float("-inf")
        self._offset = max(self._offset, (board.now if board else 0.0) - time.monotonic())
        self._collector.patience = max(self._collector.patience, board.patience if board else 0.0)
        nodes = self._collector.collect(time.monotonic() + self._offset, with_parcels=False)
        latest = sorted((node for node in nodes if node.summary.parts), key=lambda n: _shown(n).began_at + n.offset)
        lines = {line.rank: line for node in latest for line in _lines(node)}
        size = _shown(latest[-1]).size if latest else 0
        return Overview(
            size,
            [line for rank, line in sorted(lines.items()) if rank < size],
            len(nodes),
            self._verdict(),
            self._collector.damage,
            board is not None and board.is_closed,
            max(1.0, messages.period(len(nodes))),
        )

    def _verdict(self) -> str:
        with contextlib.suppress(UnreadableError):
            headline = folder.load(ownership.to_read(self._path / folder.VERDICT), _Headline, 1)
            return "" if headline.cause == "none" else f"Verdict: {headline.summary}"
        return ""


def _shown(node: Node) -> Part:
    """The largest world that is under way, or else the last."""
    live = (part for part in reversed(node.summary.parts) if part.left_at is None)
    return max(live, key=lambda part: part.size, default=node.summary.parts[-1])


def _lines(node: Node) -> Iterator[Line]:
    part = _shown(node)
    for brief in part.ranks:
        waited = None if brief.waits_since is None or node.is_silent else max(0.0, part.now - brief.waits_since)
        status = "silent" if node.is_silent else brief.status
        yield Line(brief.rank, node.summary.host, status, brief.call, brief.where, waited, brief.steady_for)
