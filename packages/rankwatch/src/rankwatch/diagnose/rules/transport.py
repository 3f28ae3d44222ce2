"""By the clock: every member made the call, with matching arguments, and it does not finish."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from rankwatch.diagnose import device_cycles, streams, wait_graph
from rankwatch.diagnose.fault import Fault
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.stack import Raised
from rankwatch.task import CommTask, State

_Calls = list[tuple[RankState, CommTask | None]]


@dataclass(frozen=True, kw_only=True)
class TransportFault(Fault):
    """A call that every member has started, and that has failed or does not finish."""

    task: CommTask
    """The one that shows it."""
    calls: Sequence[CommTask]
    """Every member's."""
    waited: float | None
    """None where the evidence has no clock."""
    error: Raised | None
    """One with which a member has ended."""
    hosts: tuple[str, ...]
    """First those on which it is stuck: in a large group, they are the few to look at."""


def find(snapshot: Snapshot) -> TransportFault | None:
    """The first overdue or failed call that no rank can be blamed for."""
    tests: dict[object, Callable[[CommTask], bool]] = {}
    for task in (*wait_graph.overdue(snapshot), *_last_failures(snapshot)):
        failed = task.state is State.FAILED
        if not failed and not _stays_in(snapshot, snapshot.ranks[task.rank], task):
            continue
        present, missing, doubtful = wait_graph.arrivals(snapshot, task)
        if not missing and not doubtful and wait_graph.count_peers(task, present):
            # A rank may call new_group without being a member, and has then a say in its own call only.
            key = (task.channel, task.seq, failed, None if task.rank in present else task.rank)
            if key not in tests:
                tests[key] = _all_did_their_part(snapshot, _calls(snapshot, task), failed=failed)
            if tests[key](task):
                return _fault(snapshot, task, [call for _, call in _calls(snapshot, task) if call])
    return None


def _calls(snapshot: Snapshot, task: CommTask) -> _Calls:
    states = (snapshot.ranks[rank] for rank in (task.rank, *task.peers))
    return [(state, state.task_at(task.channel, task.seq)) for state in states]


def _last_failures(snapshot: Snapshot) -> list[CommTask]:
    """Failures after which the rank has finished no other call on that group."""
    found = []
    for state in snapshot.ranks.values():
        for task in state.history.failed[:1]:
            later = (other for other in state.tasks if other.index > task.index and other.channel == task.channel)
            if not task.timed and all(other.state is not State.FINISHED for other in later):
                found.append(task)
    return sorted(found, key=lambda task: task.changed_at)


def _came_too_late(calls: _Calls) -> bool:
    """Whether one rank had given the call up before another of its host made it."""
    given_up: dict[str, float] = {}
    for state, call in calls:
        if call and call.state is State.FAILED:
            given_up[state.host] = min(call.changed_at, given_up.get(state.host, math.inf))
    return any(call.issued_at > given_up.get(state.host, math.inf) for state, call in calls if call)


def _all_did_their_part(snapshot: Snapshot, calls: _Calls, *, failed: bool) -> Callable[[CommTask], bool]:
    """A test for the tasks of one place. Where they failed, it depends on who had gone by the time that each did."""
    if _came_too_late(calls) or (failed and any(call and call.queued for _, call in calls)):
        return lambda task: False
    if not failed:
        stays = all(_stays_in(snapshot, state, call) for state, call in calls)
        return lambda task: stays
    departures = sorted(filter(None, (_departure(state, call) for state, call in calls)))
    first_told = list(accumulate((told for _, told in departures), min))

    def nobody_left_first(task: CommTask) -> bool:
        gone = bisect_right(departures, (task.changed_at + wait_graph.MOMENT, math.inf))
        ending = snapshot.ranks[task.rank].ending
        # They may have been still in the call when the launcher saw this rank's timeout, and ended the job.
        return not gone or (ending is not None and ending.at < first_told[gone - 1])

    return nobody_left_first


def _departure(state: RankState, call: CommTask | None) -> tuple[float, float] | None:
    """When a rank went, unless its own failure came first; and when it was told to, if it was in the call then."""
    told, failed = state.told_to_end_at, call is not None and call.state is State.FAILED
    went = [at for at in (told, state.ending.at if state.ending else None, *state.closed.values()) if at is not None]
    if not went or (failed and told is None):
        return None
    return min(went), told if told is not None and call and (call.is_open or failed) else -math.inf


def _stays_in(snapshot: Snapshot, state: RankState, call: CommTask | None) -> bool:
    if state.stopped or state.ending:
        return False
    if call is None or not (call.is_open or call.blocked):
        return True
    observed = call.blocked or streams.is_polled(snapshot, state)
    waited = snapshot.now - (call.started_at or call.issued_at) >= snapshot.stall_after
    return observed and waited and not (call.stream and _waits_for_more(snapshot, state, call))


def _waits_for_more(snapshot: Snapshot, state: RankState, call: CommTask) -> bool:
    """Whether anything but the transport may keep a call on a device from its end."""
    if state.rank in device_cycles.out_of_order(snapshot):
        return True
    for task in streams.launch_of(state, call):
        _, missing, doubtful = wait_graph.arrivals(snapshot, task)
        if missing or doubtful or wait_graph.not_started(snapshot, task):
            return True
    return bool(streams.ahead(snapshot, state, call)) or streams.is_behind_a_kernel(snapshot, state, call)


def _fault(snapshot: Snapshot, task: CommTask, calls: list[CommTask]) -> TransportFault:
    endings = (snapshot.ranks[call.rank].ending for call in calls)
    stuck_first = sorted(calls, key=lambda call: (call.state is State.FINISHED, call.rank))
    return TransportFault(
        cause="transport",
        since=task.changed_at if task.state is State.FAILED else max(call.issued_at for call in calls),
        waiting=tuple(sorted(call.rank for call in calls if call.is_open)),
        task=task,
        calls=calls,
        waited=wait_graph.waited_for(snapshot, task),
        error=next((ending.raised for ending in endings if ending and ending.raised), None),
        hosts=tuple(filter(None, dict.fromkeys(snapshot.ranks[call.rank].host for call in stuck_first))),
    )
