"""The thread that uses the exchange. Whatever happens to that, the rest of the watcher goes on."""

from __future__ import annotations

import math
import os
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence

from msgspec import structs

from rankwatch.exchange import Exchange
from rankwatch.verdict import Verdict
from rankwatch.watch.cluster import detail, messages
from rankwatch.watch.cluster.collector import Collector, Node
from rankwatch.watch.cluster.judge import Judge
from rankwatch.watch.cluster.membership import Membership
from rankwatch.watch.cluster.messages import Ruling, Summary
from rankwatch.watch.cluster.reporter import Outbox
from rankwatch.watch.storage.archive import Archive

_TIME_TO_JOIN = 5.0
_LINGER = 2.0
"""How long a watcher whose command has ended waits for the others, so that the last verdict covers them all."""
_ALONE = 1.0
_STALLED = 5.0
_LONGEST_JUDGING = 60.0
_NEWER_RUN_PERIOD = 5.0


class Courier:
    """`kill_after` is None for a watcher that ends no job, and infinite for one that does so only on proof."""

    def __init__(
        self,
        exchange: Exchange,
        archive: Archive,
        make_judge: Callable[[Ruling], Judge],
        fail: Callable[[Exception], None],
        kill_after: float | None,
    ) -> None:
        self.outbox = Outbox()
        self.notes: tuple[str, ...] = ()
        self._exchange = exchange
        self._archive = archive
        self._make_judge = make_judge
        self._fail = fail
        self._kill_after = kill_after
        self._host = os.uname().nodename
        self._name = f"{re.sub(r'[^a-zA-Z0-9-]', '_', self._host)}-{uuid.uuid4().hex[:8]}"
        self._member = Membership(exchange)
        self._judge: Judge | None = None
        self._collector = Collector(exchange, 0)
        self._judging: threading.Thread | None = None
        self._sent: dict[tuple[int, int], int] = {}
        self._started_at = self._worked_at = self._checked_at = time.monotonic()
        self._stalls_at = self._said_goodbye_at = math.inf
        self._is_halted = self._is_leaving = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, outbox: Outbox) -> None:
        earlier, self.outbox = self.outbox, outbox
        if outbox.parcels.keys() != earlier.parcels.keys() or self._is_troubled(outbox) > self._is_troubled(earlier):
            self._wake.set()

    def halt(self) -> None:
        """Fall silent, so that another watcher takes over."""
        self._is_halted = True

    @property
    def has_company(self) -> bool:
        return self._member.board is not None and self._member.board.watchers > 1

    @property
    def is_in_touch(self) -> bool:
        """Whether a judge can be relied on."""
        last = min(self._member.moved_at, self._worked_at)
        return (
            self.has_company and not self._is_halted and time.monotonic() - last < 2 * self._member.patience + _STALLED
        )

    @property
    def ruling(self) -> Ruling:
        board = self._member.board
        if board is None:
            return Ruling()
        if board.ruling.live_at < self._started_at + self._member.offset:
            return Ruling(wants_parcels=board.ruling.wants_parcels, round=board.ruling.round)
        return board.ruling

    @property
    def is_judge(self) -> bool:
        return self._member.term > 0

    def finish(self) -> Verdict | None:
        """Say the last word, and wait a little for the others'. Return the job's verdict, if there is one."""
        self._is_leaving = True
        self._wake.set()
        while self._thread.is_alive() and time.monotonic() < self._stalls_at:
            self._thread.join(0.05)
        self._is_halted = True
        if self._thread.is_alive():
            self._archive.give_up()
            return None
        return self._judge.verdict if self._judge and self.ruling.verdict else self.ruling.verdict

    def _loop(self) -> None:
        while not self._is_halted:
            self._wake.clear()
            is_leaving = self._is_leaving
            try:
                if self._round(is_leaving):
                    self._take_back_details()
                    return
                self._worked_at = time.monotonic()
            except OSError as error:
                self._archive.complain(error)
                self._archive.begin(is_new_run=False)
                self._sent.clear()
                if is_leaving:
                    return
            except Exception as error:
                self._archive.begin(is_new_run=False)
                self._fail(error)
                return
            self._stalls_at = math.inf
            period = messages.period(self._member.board.watchers if self._member.board else 1)
            is_alert = is_leaving or self.ruling.wants_parcels or self._is_troubled(self.outbox)
            is_alone = not self.has_company and all(part.is_whole for part in self.outbox.parts)
            self._wake.wait(_ALONE if is_alone else period / 2 if is_alert and period <= 1 else period)

    def _round(self, is_leaving: bool) -> bool:
        """Return whether it was the last."""
        member = self._member
        self._stalls_at = time.monotonic() + _STALLED
        if not member.run:
            self._archive.begin(is_new_run=member.join(self._is_in_a_hurry))
        run, term = member.run, member.term
        self._send(is_leaving)
        member.look()
        if member.term and time.monotonic() - self._checked_at > _NEWER_RUN_PERIOD:
            self._checked_at = time.monotonic()
            member.follow_newer_run()
        if (member.run, member.term) != (run, term) or not member.term:
            self._judge = None
        if member.term:
            return self._preside(is_leaving)
        board = member.board
        assert board
        return is_leaving and (board.is_closed or (self._has_lingered() and not board.is_vacant))

    def _take_back_details(self) -> None:
        """Once every watcher has ended, nobody needs the source code and messages that were sent for the verdict."""
        member = self._member
        for number, parcel in self.outbox.parcels.items() if member.board and member.board.is_closed else ():
            if parcel.has_details:
                bare = structs.replace(parcel, body=detail.without_details(parcel.body, lambda _: ""))
                self._exchange.put(f"{member.run}/parcels/{self._name}-{number}", messages.encode(bare))

    def _is_in_a_hurry(self) -> bool:
        """Asked between readings of an earlier run's board, so the exchange has not stalled."""
        self._stalls_at = time.monotonic() + _STALLED
        return self._is_leaving

    def _send(self, is_leaving: bool) -> None:
        outbox, member = self.outbox, self._member
        for number, parcel in outbox.parcels.items():
            if self._sent.get((member.run, number)) != parcel.serial or is_leaving > (self._said_goodbye_at < math.inf):
                self._exchange.put(f"{member.run}/parcels/{self._name}-{number}", messages.encode(parcel))
                self._sent[member.run, number] = parcel.serial
        clock = (member.clock, member.offset, time.monotonic())
        summary = Summary(
            self._host, *clock, outbox.parts, outbox.notes, self._kill_after, outbox.interrupted_at, is_leaving
        )
        self._exchange.put(f"{member.run}/nodes/{self._name}", messages.encode(summary))
        if is_leaving:
            self._said_goodbye_at = min(self._said_goodbye_at, time.monotonic())

    def _preside(self, is_leaving: bool) -> bool:
        member = self._member
        if self._judge is None:
            self._judge = self._make_judge(member.board.ruling if member.board else Ruling())
            self._collector = Collector(self._exchange, member.run)
        judge, now = self._judge, member.now
        self._stalls_at += len(self._collector.nodes) / 100
        self._collector.patience = member.patience
        nodes = self._collector.collect(now)
        member.patience = self._collector.patience
        self.notes = self._collector.damage
        watchers = max(len(nodes), member.board.watchers if member.board else 1)
        is_over = all(node.summary.has_ended or node.is_silent for node in nodes)
        has_all_parcels = all(
            part.parcel == getattr(node.parcels.get(part.number), "serial", 0)
            for node in nodes
            for part in node.summary.parts
        )
        has_heard_all = is_over and has_all_parcels and len(nodes) == watchers and not self._expects_company(nodes)
        is_last = is_leaving and (has_heard_all or self._has_lingered())
        if watchers > 1:
            self._consider(judge, nodes, now, last=is_last)
        member.post(watchers, judge.ruling, is_vacant=is_last, is_closed=is_last and is_over)
        return is_last

    def _consider(self, judge: Judge, nodes: Sequence[Node], now: float, *, last: bool) -> None:
        """On a thread of its own: it can take seconds, in which the board must go on moving."""

        def consider() -> None:
            try:
                judge.consider(nodes, now, self._member.patience, self.notes, last=last)
            except Exception as error:
                self._fail(error)

        if last:
            self._stalls_at = time.monotonic() + _LONGEST_JUDGING
            self._await_judging(judge, len(nodes))
        if not (self._judging and self._judging.is_alive()):
            self._judging = threading.Thread(target=consider, daemon=True)
            self._judging.start()
            self._judging.join(0.1)
        if last:
            self._await_judging(judge, len(nodes))
            self._archive.drain()
            self._stalls_at = time.monotonic() + _STALLED

    def _await_judging(self, judge: Judge, watchers: int) -> None:
        while self._judging and self._judging.is_alive() and not self._is_halted:
            self._judging.join(messages.period(watchers))
            if self._judging.is_alive():
                self._member.post(watchers, judge.ruling)

    def _expects_company(self, nodes: Sequence[Node]) -> bool:
        """A short job can end here before the watcher of the ranks that it spoke with has joined the run."""
        if len(nodes) > 1 or time.monotonic() > self._started_at + _TIME_TO_JOIN:
            return False
        return any(part.has_communicated and not part.is_whole for part in self.outbox.parts)

    def _has_lingered(self) -> bool:
        """For longer where the job has failed and no one is named yet: a node may be about to count as lost."""
        member, verdict = self._member, self.ruling.verdict
        waited = time.monotonic() - self._said_goodbye_at
        least = _LINGER + 2 * messages.period(member.board.watchers if member.board else 1)
        is_heard = member.moved_at > self._said_goodbye_at + least / 2
        is_open = any(part.is_falling for part in self.outbox.parts[-1:]) and not (verdict and verdict.culprits)
        return waited >= (least if is_heard and not is_open else least + 2 * min(member.patience, 10.0))

    def _is_troubled(self, outbox: Outbox) -> bool:
        return any(part.is_troubled and not part.is_whole and part.gone_at is None for part in outbox.parts)
