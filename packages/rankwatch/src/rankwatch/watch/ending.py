"""Ending one world's processes, where a command runs other worlds beside it."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Collection, Iterable

import psutil

from rankwatch.watch.job import TERM_PATIENCE, send
from rankwatch.watch.process import Watched
from rankwatch.watch.watchdog import Case, Watchdog


def runs_other_worlds(watchdog: Watchdog, faulty: Collection[Case]) -> bool:
    """Whether a process lives that is, or is about to be, a rank of a world with no fault."""
    broken = (case for case in watchdog.cases if case in faulty or case.attempt.verdict.proven)
    lost = {seat.process for case in broken for seat in case.seats.values() if not seat.moved_on}
    pids, launches = {process.info.pid for process in lost}, {process.info.launch for process in lost}
    launchers = _ancestors(lost)  # a scheduler may have given them a rank
    return any(
        bool(process.reader.notes.joins)
        or (process.info.rank is not None and process.info.launch not in launches and process.info.pid not in launchers)
        for process in watchdog.roster.processes.values()
        if process not in lost and process.info.parent not in pids and process.is_running
    )


def _ancestors(ranks: Iterable[Watched]) -> set[int]:
    found = set()
    for parent in {rank.info.parent for rank in ranks}:
        with contextlib.suppress(psutil.Error):
            found |= {parent, *(process.pid for process in psutil.Process(parent).parents())}
    return found


class WorldEnder:
    """Sends SIGTERM to a world's ranks and their children, and later SIGKILL. It never blocks."""

    def __init__(self) -> None:
        self.ended: set[Case] = set()
        self._kill_at: dict[psutil.Process, float] = {}

    def end(self, cases: Collection[Case]) -> None:
        self.ended.update(cases)
        processes = _with_children(seat.process for case in cases for seat in case.seats.values())
        self._kill_at |= dict.fromkeys(processes, time.monotonic() + TERM_PATIENCE)
        for number in (signal.SIGTERM, signal.SIGCONT):
            send(processes, number)

    def tick(self) -> None:
        for process, at in list(self._kill_at.items()):
            if time.monotonic() >= at:
                send([process], signal.SIGKILL)
                del self._kill_at[process]


def _with_children(ranks: Iterable[Watched]) -> list[psutil.Process]:
    found = []
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            if rank.is_running:
                process = psutil.Process(rank.info.pid)
                found += [process, *process.children(recursive=True)]
    return found
