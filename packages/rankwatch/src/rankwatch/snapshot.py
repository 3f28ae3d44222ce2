"""What is known of one world at one instant: the input of every rule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rankwatch.stack import Raised, Stack
from rankwatch.task import Channel, CommTask, GroupInfo


class Head(NamedTuple):
    """The last call that a channel accepted. It outlives the ring of tasks."""

    seq: int
    digest: int


@dataclass(frozen=True)
class ThreadStack:
    """The live stack of a thread of a rank, or of one of its child processes."""

    pid: int
    stack: Stack
    main: bool = True


@dataclass(frozen=True)
class Ending:
    """How a rank's process ended, or began to."""

    at: float
    exit_code: int | None = None
    signal: str = ""
    raised: Raised | None = None
    stack: Stack = ()
    """Where it raised, crashed or asked to exit."""
    vanished: bool = False
    """It is gone without a word, and its status could not be learned."""
    native_thread: bool = False
    """It crashed on a thread that runs no Python."""
    on_request: bool = False
    """Its launcher, or the user, had told it to end."""

    @property
    def abnormal(self) -> bool:
        return bool(self.signal or self.exit_code or self.vanished)


@dataclass(frozen=True, eq=False)
class RankState:
    """One rank. Every field has a default, so that a test names only what matters to it."""

    rank: int
    tasks: tuple[CommTask, ...] = ()
    """Its unfinished and recent tasks, oldest first."""
    heads: Mapping[Channel, Head] = field(default_factory=dict)
    groups: tuple[GroupInfo, ...] = ()
    closed: Mapping[str, float] = field(default_factory=dict)
    """When it destroyed each group, by the group's key."""
    active: Mapping[str, float] = field(default_factory=dict)
    """When it last issued or finished a call on each group."""
    host: str = ""
    pid: int = 0
    complete: bool = True
    """False once its recorder has given up, or where its journal is damaged: silence then proves nothing."""
    overflowed: bool = False
    """It has used more channels than a journal counts."""
    steady_for: float = 0.0
    """Seconds between the first and the last reading that found its journal unchanged."""
    free_threads: int | None = None
    """Its threads that are in no wait and could issue a call; None where they were not counted."""
    polled_at: float = 0.0
    """When it last checked its unfinished tasks for completion."""
    stopped: bool = False
    """Frozen by a signal or a debugger."""
    ending: Ending | None = None
    stacks: tuple[ThreadStack, ...] = ()

    @cached_property
    def numbered(self) -> Mapping[Channel, Mapping[int, CommTask]]:
        """Its tasks by channel and sequence number."""
        channels: dict[Channel, dict[int, CommTask]] = {}
        for task in self.tasks:
            if task.seq and task.channel:
                channels.setdefault(task.channel, {})[task.seq] = task
        return channels

    @cached_property
    def counts(self) -> Mapping[Channel, int]:
        """How many calls it has made on each channel."""
        counts = {channel: head.seq for channel, head in self.heads.items()}
        for channel, tasks in self.numbered.items():
            counts[channel] = max(counts.get(channel, 0), *tasks)
        return counts


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The ranks of one world that could be seen.

    Snapshot(size=2, ranks={0: RankState(0, tasks), 1: RankState(1)}, now=100.0)
    """

    size: int
    ranks: Mapping[int, RankState]
    now: float = 0.0
    stall_after: float = 60.0
    awake_since: float = 0.0
    """When the job was last resumed as a whole. Time before it counts as no wait."""
    uncounted: frozenset[str] = frozenset()
    """Keys of groups that carry traffic which the journals miss, so that their numbers mean nothing."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """The text of the files on the stacks. Filled once some rule has returned a verdict."""
