"""Simulating all ranks, to see whether some wait for each other in a cycle.

A send or a receive only posts. The action that needs the data waits, until the other rank has got to its send.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankwatch.text import numbers
from rankwatch_pipeline.proof.layout import ABSENT, Layout
from rankwatch_pipeline.proof.result import Problem
from rankwatch_pipeline.schedule import Numbers


class Waits(NamedTuple):
    """Each action that waits for another rank, in the schedule's order. A missing action is not waited for."""

    consumer: Numbers
    provider: Numbers
    held: Numbers
    awaited: Numbers
    """As the first two; but torch adds no send or receive inside an overlap, which so waits and provides as a whole."""


class Execution(NamedTuple):
    """The outcome of simulating a schedule."""

    waits: Waits
    order: list[int]
    """The waits, each after all that had to end before it could."""
    cycles: list[list[int]]


def simulate(layout: Layout) -> Execution:
    """Order the waits, and find their cycles.

    A rank runs until it needs another, which then runs just as far as is needed. So each wait is looked at twice.
    """
    waits, ranks = _waits(layout), layout.schedule.ranks
    bounds = np.searchsorted(waits.held, layout.schedule.bounds).tolist()
    peers = layout.rank[waits.awaited].tolist()
    needs = np.searchsorted(waits.held, waits.awaited, side="right").tolist()
    at, goals, is_running = bounds[:-1], [0] * ranks, [False] * ranks
    run = Execution(waits, [], [])
    for root in range(ranks):
        chain, goals[root], is_running[root] = [root], bounds[root + 1], True
        while chain:
            rank = chain[-1]
            wait = at[rank]
            if wait >= goals[rank]:
                is_running[chain.pop()] = False
            elif at[peer := peers[wait]] >= needs[wait]:
                run.order.append(wait)
                at[rank] = wait + 1
            elif not is_running[peer]:
                goals[peer], is_running[peer] = needs[wait], True
                chain.append(peer)
            else:
                cycle = [chain.pop()]
                while cycle[-1] != peer:
                    cycle.append(chain.pop())
                run.cycles.append([at[member] for member in cycle])
                for member in cycle:  # they are let through, so that later cycles are found too
                    at[member] += 1
                    is_running[member] = member == peer
                chain.append(peer)
    return run


def errors(layout: Layout, run: Execution) -> Iterator[Problem]:
    """An error for each wait that is part of a cycle."""
    for cycle in run.cycles:
        blocked = {int(layout.rank[run.waits.consumer[wait]]): int(run.waits.consumer[wait]) for wait in cycle}
        members = numbers(blocked)
        for wait in cycle:
            action, provider = int(run.waits.consumer[wait]), int(run.waits.provider[wait])
            peer = int(layout.rank[provider])
            reason = f"waits for {layout.cite(provider, action)}, but rank {peer} waits at {layout.name(blocked[peer])}"
            yield layout.problem(action, "cycle", f"{reason}: ranks {members} deadlock in a cycle")


def _waits(layout: Layout) -> Waits:
    transfers = layout.transfers
    consumer, provider = transfers.consumer, transfers.send if layout.schedule.has_comms else transfers.producer
    real = transfers.is_remote & (consumer != ABSENT) & (provider != ABSENT)
    real &= layout.rank[consumer] != layout.rank[provider]
    order = np.flatnonzero(real)[np.argsort(consumer[real], kind="stable")]
    consumer, provider = consumer[order], provider[order]
    if layout.schedule.has_comms:
        return Waits(consumer, provider, consumer, provider)
    cells = layout.rank * layout.schedule.steps + layout.step
    first, last = np.searchsorted(cells, cells[consumer]), np.searchsorted(cells, cells[provider], side="right") - 1
    return Waits(consumer, provider, first, last)
