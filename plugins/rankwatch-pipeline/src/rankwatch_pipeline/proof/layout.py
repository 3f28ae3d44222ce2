"""Where each stage lives, and where in the schedule each action is. An action is known by its index there."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from rankwatch_pipeline import kinds
from rankwatch_pipeline.proof.result import Problem
from rankwatch_pipeline.schedule import Numbers, Schedule

Mask = npt.NDArray[np.bool_]

ABSENT = -1


def where(mask: Mask, *columns: npt.NDArray[Any]) -> Iterator[tuple[int, ...]]:
    """The columns' values at each place where the mask holds."""
    return zip(*(column[mask].tolist() for column in columns), strict=True)


class Transfers(NamedTuple):
    """Each activation and gradient that goes from a stage to the next, and the four actions on its way."""

    producer: Numbers
    send: Numbers
    recv: Numbers
    consumer: Numbers
    source: Numbers
    target: Numbers
    """Stages."""
    microbatch: Numbers
    is_local: Mask
    is_remote: Mask


class Layout:
    """A schedule's actions, indexed for the checks."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.rank, self.step, self.stage, self.kind, self.microbatch = schedule.actions
        self.index = np.arange(len(schedule))
        self.in_range: Mask = (self.stage < schedule.stages) & (self.microbatch < schedule.microbatches)
        self.counted: Mask = self.in_range & (self.kind < kinds.PER_MICROBATCH)
        self.owner = self._owners()
        """By stage: the rank that has most of its actions."""
        self.at = self._positions()
        """By kind, stage and microbatch: the first such action, that of the stage's own rank before any other."""
        self.backward = np.where(self.at[kinds.BACKWARD] != ABSENT, self.at[kinds.BACKWARD], self.at[kinds.INPUT])
        """B, or else I."""

    def name(self, action: int) -> str:
        """An action as torch writes it."""
        return kinds.spell(int(self.stage[action]), int(self.kind[action]), int(self.microbatch[action]))

    def cite(self, action: int, seen_from: int) -> str:
        """An action with its step, and with its rank if that is not `seen_from`'s."""
        rank = f"rank {self.rank[action]}, " * bool(self.rank[action] != self.rank[seen_from])
        return f"{self.name(action)} ({rank}step {self.step[action]})"

    def problem(self, action: int, code: str, reason: str) -> Problem:
        """A problem at an action."""
        return Problem(int(self.rank[action]), int(self.step[action]), self.name(action), code, reason)

    def precedes(self, first: Numbers, second: Numbers) -> Mask:
        """Where both exist, on one rank, in this order."""
        return np.asarray((first != ABSENT) & (first < second) & (self.rank[first] == self.rank[second]))

    @cached_property
    def transfers(self) -> Transfers:
        """All that goes from one stage to another."""
        stage, microbatch = np.indices(self.backward.shape)
        at, forward, lower, upper = self.at, self.at[kinds.FORWARD], slice(None, -1), slice(1, None)
        up = (forward[lower], at[kinds.SEND_F, lower], at[kinds.RECV_F, upper], forward[upper])
        down = (self.backward[upper], at[kinds.SEND_B, upper], at[kinds.RECV_B, lower], self.backward[lower])
        ends = ((stage[lower], stage[upper]), (stage[upper], stage[lower]), (microbatch[lower], microbatch[lower]))
        producer, send, recv, consumer, source, target, number = (
            np.concatenate(pair, axis=None) for pair in (*zip(up, down, strict=True), *ends)
        )
        sender, receiver = self.owner[source], self.owner[target]
        placed = (sender != ABSENT) & (receiver != ABSENT)
        local, remote = placed & (sender == receiver), placed & (sender != receiver)
        return Transfers(producer, send, recv, consumer, source, target, number, local, remote)

    def _owners(self) -> Numbers:
        pairs, counts = np.unique((self.stage * self.schedule.ranks + self.rank)[self.in_range], return_counts=True)
        stages, ranks = np.divmod(pairs[np.argsort(-counts, kind="stable")], self.schedule.ranks)
        placed, first = np.unique(stages, return_index=True)
        owner = np.full(self.schedule.stages, ABSENT)
        owner[placed] = ranks[first]
        return owner

    def _positions(self) -> Numbers:
        shape, size = (kinds.PER_MICROBATCH, self.schedule.stages, self.schedule.microbatches), len(self.index)
        actions = self.index[self.counted]
        slots = np.ravel_multi_index((self.kind[actions], self.stage[actions], self.microbatch[actions]), shape)
        is_misplaced = self.rank[actions] != self.owner[self.stage[actions]]
        first = np.full(np.prod(shape), 2 * size)
        np.minimum.at(first, slots, actions + size * is_misplaced)
        return np.where(first < 2 * size, first % size, ABSENT).reshape(shape)
