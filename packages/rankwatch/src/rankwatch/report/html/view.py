"""What every part of the page asks about a rank: its role, its state and the calls that hold it."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from typing import NamedTuple

from rankwatch.diagnose import streams, wait_graph, wording
from rankwatch.diagnose.memo import per_object
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.stack import Stack
from rankwatch.task import ANY, Channel, CommTask, GroupInfo
from rankwatch.text import numbers
from rankwatch.verdict import Verdict

_MOST_ALONE = 8
"""More culprits than this are grouped, though only with each other."""
_DEEPEST_QUEUE = 64
_WIDEST_LIST = 28
_SERIAL = re.compile(r"[0-9a-f]{12,}|[-_.:/]?\d+")


class RankLabel(NamedTuple):
    """The label of a row or a box: its ranks in words."""

    name: str
    detail: str
    badge: str


class JobView:
    """A verdict and its snapshot, with each rank's badge, state and unfinished calls worked out once."""

    def __init__(self, verdict: Verdict, snapshot: Snapshot) -> None:
        self.verdict, self.snapshot = verdict, snapshot
        self.culprits = frozenset(verdict.culprits)
        self.everyone = sorted({*snapshot.ranks, *range(snapshot.size)})
        self.oldest_open = {rank: _oldest_open(state) for rank, state in snapshot.ranks.items()}
        """For each rank, the oldest call of each channel that has not got through."""
        self.queued = {
            id(task)
            for rank, oldest_open in self.oldest_open.items()
            for task in oldest_open[1:]
            if streams.ahead(snapshot, snapshot.ranks[rank], task)
        }
        """The ids of those that a device cannot start before another has ended."""
        hosts, silent = set(verdict.hosts), {rank for node in snapshot.silent for rank in node.ranks}
        self.badges = {rank: "suspect host" for rank, state in snapshot.ranks.items() if state.host in hosts}
        self.badges.update(dict.fromkeys(self.culprits, "culprit"))
        self.waiting = {rank for rank, state in snapshot.ranks.items() if verdict.is_fault and self._waits(state)}
        """The ranks that are alive, fully recorded and in a call."""
        self.states = {rank: self._state(rank, silent) for rank in self.everyone}
        self._is_user: dict[str, bool] = {}
        self._library_lines: dict[Stack, str] = {}
        self.where = per_object(self._where)

    def role(self, rank: int, most_alone: int = _MOST_ALONE) -> tuple[str, int, str]:
        """A rank's badge and state, as a key: ranks are shown together only if it is equal."""
        alone = rank in self.culprits and len(self.culprits) <= most_alone
        return self.badges.get(rank, ""), rank if alone else -1, self.states.get(rank, "not seen")

    def label(self, ranks: Collection[int]) -> RankLabel:
        """The label for ranks that are shown together."""
        first = next(iter(ranks))
        badge = self.badges.get(first, "")
        if len(ranks) == 1:
            state = self.snapshot.ranks.get(first)
            process = (state.host, state.pid and f"pid {state.pid}") if state else ()
            return RankLabel(f"rank {first}", ", ".join(part for part in process if part), badge)
        if len(ranks) <= 4 and len(listed := numbers(ranks)) <= 10:
            return RankLabel(f"ranks {listed}", "", badge)
        return RankLabel(f"{len(ranks):,} ranks", _brief(numbers(ranks)), badge)

    def _where(self, stack: Stack) -> str:
        """`wording.where`, fast enough for a hundred thousand tasks."""
        for frame in reversed(stack):
            if frame.file not in self._is_user:
                self._is_user[frame.file] = frame.is_user
            if self._is_user[frame.file]:
                return str(frame)
        if (line := self._library_lines.get(stack)) is None:
            line = self._library_lines[stack] = wording.where(stack)
        return line

    def _waits(self, state: RankState) -> bool:
        is_running = state.complete and not state.ending and not state.stopped
        return is_running and any(task.is_open or task.blocked for task in self.oldest_open[state.rank])

    def _state(self, rank: int, silent: Collection[int]) -> str:
        state = self.snapshot.ranks.get(rank)
        if state is None:
            return "its watcher fell silent" if rank in silent else "not seen"
        if ending := state.ending:
            if ending.error:
                return f"raised {ending.error.type}"
            if ending.signal or ending.vanished:
                return f"ended by {ending.signal}" if ending.signal else "vanished"
            return f"exited with code {ending.exit_code}" if ending.exit_code else "exited"
        if state.stopped or not state.complete:
            return "stopped" if state.stopped else "journal incomplete"
        if not self.verdict.is_fault:
            return "running"
        return "waiting" if rank in self.waiting else "in no call"

    def stuck(self, rank: int) -> list[CommTask]:
        """The oldest unfinished calls of a rank that are not queued behind another."""
        return [task for task in self.oldest_open.get(rank, ()) if id(task) not in self.queued]


def _brief(listed: str) -> str:
    """Cut between two runs, never inside a number."""
    return listed if len(listed) <= _WIDEST_LIST else listed[: _WIDEST_LIST - 3].rpartition(", ")[0] + ", ..."


def _oldest_open(state: RankState) -> list[CommTask]:
    history = state.history
    failed = history.failed[:1] if history.failed and not history.has_recovered else ()
    found: dict[Channel | None, CommTask] = {}
    for task in (*failed, *history.unfinished[:_DEEPEST_QUEUE]):
        holds = task.blocked or task.stream or task.awaited_at is not None or not task.is_open
        if holds and not wait_graph.is_listener(task):
            found.setdefault(task.channel, task)
    return list(found.values())


def channel_ranks(task: CommTask) -> tuple[int, ...]:
    """The ranks of a task's channel, without the copy that `peers` makes."""
    if task.is_message:
        return tuple(sorted({task.rank, task.peer} - {ANY}))
    return task.group.members if task.group else (task.rank,)


def kind_of(group: GroupInfo | None) -> str:
    """A group's name without its numbers: equal for groups that do the same work, as all tensor-parallel ones."""
    return _kind(group.description or group.name, len(group.members)) if group else ""


@functools.lru_cache(maxsize=1 << 15)
def _kind(name: str, size: int) -> str:
    return f"{_SERIAL.sub('', name[:64]).strip('_-.:/ ') or 'group'} ({size:,} ranks)"
