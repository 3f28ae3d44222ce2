"""Telling a rank that ended because of another, a victim, from one that failed by itself."""

from __future__ import annotations

import math
from bisect import bisect_right
from typing import NamedTuple

from rankwatch.diagnose import deadlines, streams, wait_graph
from rankwatch.diagnose.memo import per_snapshot
from rankwatch.frameworks import device_error
from rankwatch.snapshot import Ending, RankState, Snapshot
from rankwatch.task import State

CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
SHUTDOWN = 2.0
"""A launcher that ends a job signals all of its ranks within this time."""

_SHORTEST_TIMEOUT = 3.0
_TEARDOWN = 10.0
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM")


class _JobEndings(NamedTuple):
    """What the heuristics need to know of all ranks."""

    hosts: int
    told_to_end: int
    first_ending: float
    timeouts: list[float]
    """When ranks gave up waiting, in order."""
    crashes: list[float]


def is_victim(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """Whether a rank's abnormal end follows from another's fault, by the first of `HEURISTICS` that applies."""
    return next((answer for applies, answer in HEURISTICS.items() if applies(snapshot, state, ending)), False)


def own_device_faulted(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """Its GPU has faulted. Its calls then fail too, with errors that do not say why."""
    return bool(state.device_error)


def raised_communication_error(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """A communication library reported a lost peer or a timeout."""
    return ending.raised is not None and ending.raised.from_comm


def told_to_end_alone(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """It was signalled while all was well, and the ranks that need it were not."""
    told_at = state.told_to_end_at
    if told_at is None or told_at > ending.at or _job(snapshot).told_to_end > 1:
        return False
    for other in snapshot.ranks.values():
        troubled = [task.changed_at for task in other.history.failed] + ([other.ending.at] if other.ending else [])
        if other is not state and min(troubled, default=told_at) < told_at:
            return False
    return snapshot.now - told_at >= SHUTDOWN and bool(wait_graph.left_waiting(snapshot, state.rank))


def told_to_end(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """Its launcher, or the user, signalled it before it ended."""
    return state.told_to_end_at is not None and state.told_to_end_at <= ending.at


def raised_device_error(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """Its exception says that its own GPU has faulted or is full."""
    return ending.raised is not None and bool(device_error(ending.raised.message))


def killed_after_a_failure(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """It was killed just as a rank crashed or gave up waiting. mpiexec does that, unseen."""
    if ending.signal not in _FROM_OUTSIDE and not ending.vanished:
        return False
    job = _job(snapshot)
    after_a_timeout = any(0 <= ending.at - at < _TEARDOWN for at in _nearest(job.timeouts, ending.at))
    return after_a_timeout or any(abs(ending.at - at) < 1.0 for at in _nearest(job.crashes, ending.at))


def gave_up_waiting(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """A watchdog or a deadline of its own ended a long wait."""
    return deadlines.given_up(snapshot, state, ending) is not None


def exited_while_a_thread_waited(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """It exited with a status and no stack while another thread was in a call. That is how Ray ends a worker."""
    if not ending.exit_code or ending.stack:
        return False
    return any(
        task.blocked and not task.main_thread and not wait_graph.is_listener(task) for task in state.history.unfinished
    )


def aborted_by_its_backend(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """The backend aborted the process over a timeout or a peer.

    gloo aborts from its own thread when a peer misbehaves. NCCL's watchdog does on a timeout or a lost peer, but also
    on an error of the rank's own device, which is all that is left if neither can have happened.
    """
    tasks = state.history.unfinished
    # On nccl2, the thread that makes the next call may be the one that finds the timeout.
    in_backend = ending.native_thread or any(task.blocked and task.stream for task in tasks)
    if ending.signal != "SIGABRT" or not in_backend:
        return False
    if state.history.failed or not all(task.stream for task in tasks):
        return True
    running = (task for task in streams.recorded(state).front if not task.queued)
    if any(ending.at - task.issued_at >= _SHORTEST_TIMEOUT for task in running):
        return True
    job = _job(snapshot)
    may_have_lost_a_peer = len(snapshot.ranks) < snapshot.size or job.hosts > 1 or job.first_ending < ending.at
    return bool(tasks) and may_have_lost_a_peer


def last_call_failed(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """Its last call failed, and it then ended with an error of its own making."""
    calls = [task for task in state.tasks[-4:] if task.op != "destroy"]
    return bool(calls) and calls[-1].state is State.FAILED and ending.signal != "SIGKILL"


HEURISTICS = {
    own_device_faulted: False,
    raised_communication_error: True,
    told_to_end_alone: False,
    told_to_end: True,
    raised_device_error: False,
    killed_after_a_failure: True,
    gave_up_waiting: True,
    exited_while_a_thread_waited: True,
    aborted_by_its_backend: True,
    last_call_failed: True,
}
"""Each heuristic, in order, and whether a rank that it applies to is a victim."""


@per_snapshot
def _job(snapshot: Snapshot) -> _JobEndings:
    states = snapshot.ranks.values()
    ended = [(state, state.ending) for state in states if state.ending]
    return _JobEndings(
        hosts=len({state.host for state in states}),
        told_to_end=sum(state.told_to_end_at is not None for state in states),
        first_ending=min((ending.at for _, ending in ended), default=math.inf),
        timeouts=sorted(
            ending.at
            for state, ending in ended
            if (ending.raised and ending.raised.type == "CommTimeout") or deadlines.given_up(snapshot, state, ending)
        ),
        crashes=sorted(
            ending.at
            for state, ending in ended
            if ending.signal in CRASHES and not ending.native_thread and not state.history.failed
        ),
    )


def _nearest(times: list[float], at: float) -> list[float]:
    """The last of some sorted times up to `at`, and the first after it."""
    after = bisect_right(times, at)
    return times[max(after - 1, 0) : after + 1]
