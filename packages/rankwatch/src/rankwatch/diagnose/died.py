"""Proof: a rank raised, crashed, was killed or exited with an error, and not because of another."""

from __future__ import annotations

import math
import signal
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rankwatch.diagnose import deadlines, source, streams, wait_graph, wording
from rankwatch.diagnose.memo import per_object, per_snapshot
from rankwatch.diagnose.wait_graph import NOBODY, Ranks
from rankwatch.frameworks import device_error
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Ending, RankState, Snapshot
from rankwatch.stack import innermost, readable
from rankwatch.task import CommTask, State
from rankwatch.text import ranks, shorten
from rankwatch.verdict import CallRow, Detail, Verdict

RANKWATCH_API = 1

_SHUTDOWN = 2.0
"""A launcher that ends a job signals all of its ranks within this time."""
_SHORTEST_TIMEOUT = 3.0
_TEARDOWN = 10.0
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM")
_POLITE = ("SIGTERM", "SIGINT", "SIGHUP")
_POLITE_STATUSES = tuple(128 + signal.Signals[name] for name in _POLITE)
_ADVICE = {
    "SIGKILL": "Look for the out-of-memory killer (dmesg, the cgroup's memory.events) or a scheduler's limit.",
    "SIGTERM": "Find what sent the signal: a scheduler, a preemption or a person.",
    "SIGBUS": "Look for a full /dev/shm or a mapped file that was cut short.",
}
_FAULTED = "A GPU's fault shows some time after its cause. CUDA_LAUNCH_BLOCKING=1 gives the line of a kernel's own."


class _Job(NamedTuple):
    """What tells a victim from a culprit, apart from the rank's own state."""

    hosts: int
    told_to_end: int
    first_ending: float
    timeouts: list[float]
    """When ranks gave up waiting, in order."""
    crashes: list[float]


@per_snapshot
def _job(snapshot: Snapshot) -> _Job:
    states = snapshot.ranks.values()
    ended = [(state, state.ending) for state in states if state.ending]
    return _Job(
        len({state.host for state in states}),
        sum(state.told_to_end_at is not None for state in states),
        min((ending.at for _, ending in ended), default=math.inf),
        sorted(
            e.at
            for state, e in ended
            if (e.raised and e.raised.type == "CommTimeout") or deadlines.given_up(snapshot, state, e)
        ),
        sorted(e.at for state, e in ended if e.signal in _CRASHES and not e.native_thread and not state.history.failed),
    )


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    dead = [(state, state.ending) for state in snapshot.ranks.values() if state.ending and state.ending.abnormal]
    dead = [(state, ending) for state, ending in dead if not _is_victim(snapshot, state, ending)]
    stopped = {state.rank for state, ending in dead if _was_stopped(ending)}
    if stopped and _were_spare(snapshot, frozenset(stopped)):
        dead = [(state, ending) for state, ending in dead if state.rank not in stopped]
    if not dead:
        return None
    first, ending = min(dead, key=lambda pair: (_since(*pair), pair[0].rank))
    line, manner = per_object(innermost), _manner(ending)
    alike = (state for state, other in dead if _manner(other) == manner and line(other.stack) == line(ending.stack))
    culprits = sorted(state.rank for state in alike)
    if not (ending.signal or ending.raised or ending.vanished) and _all_leave(snapshot, culprits):
        return None
    return verdict(snapshot, culprits, first, ending, _since(first, ending))


def _was_stopped(ending: Ending) -> bool:
    """By a signal from outside, as far as its end shows."""
    if ending.raised and ending.raised.type != "SystemExit":
        return ending.raised.type == "KeyboardInterrupt"
    return ending.signal in (*_POLITE, "SIGKILL") or ending.vanished or (ending.exit_code or 0) in _POLITE_STATUSES


def _were_spare(snapshot: Snapshot, stopped: Ranks) -> bool:
    """Whether the job has done without these ranks, as when its script stops a server that has served."""
    others = [state for rank, state in snapshot.ranks.items() if rank not in stopped]
    if any(state.told_to_end_at is not None or (state.ending and state.ending.abnormal) for state in others):
        return False
    states = [snapshot.ranks[rank] for rank in stopped]
    if not all(map(_has_left, states)):
        if not others or len(snapshot.ranks) < snapshot.size:
            return False
        # The out-of-memory killer sends SIGKILL. Any other signal is no fault until the rank is missed.
        is_polite = not any(
            state.ending and (state.ending.signal == "SIGKILL" or state.ending.vanished) for state in states
        )
        if not is_polite and not all(state.ending or _has_left(state) for state in others):
            return False
    are_elsewhere = per_object(stopped.isdisjoint)
    return all(
        are_elsewhere(wait_graph.members(snapshot, task)) for state in others for task in wait_graph.unresolved(state)
    )


def _has_left(state: RankState) -> bool:
    return any(group.name == "default" and group.key in state.closed for group in state.groups[:1])


def _since(state: RankState, ending: Ending) -> float:
    """A rank that tidies up before it fails began to fail then."""
    last = state.tasks[-1] if state.tasks else None
    return min(ending.at, last.issued_at) if last and last.op == "destroy" else ending.at


def _manner(ending: Ending) -> object:
    return ending.signal, ending.exit_code, ending.raised and ending.raised.type


def _all_leave(snapshot: Snapshot, culprits: Sequence[int]) -> bool:
    """Whether a status is just the job's way to end: no rank is left in a call, and none runs on for long."""
    last = max(state.ending.at for state in snapshot.ranks.values() if state.ending)
    running = any(not state.ending and not state.closed for state in snapshot.ranks.values())
    return (not running or snapshot.now - last < _SHUTDOWN) and not _any_needed(snapshot, frozenset(culprits))


def _any_needed(snapshot: Snapshot, culprits: Ranks) -> bool:
    """Whether someone is missing from a call that is among `wait_graph.left_waiting` for any of them."""
    are_innocent = per_object(culprits.isdisjoint)

    @cache
    def newcomers(members: Ranks, met: Ranks) -> Ranks:
        return (members & culprits) - met

    for state in snapshot.ranks.values():
        earlier: dict[int, Ranks] = {}
        for task in wait_graph.unresolved(state):
            members = wait_graph.members(snapshot, task)
            if missing := wait_graph.roll(snapshot, task).missing:
                new = newcomers(members, max(earlier.values(), key=len, default=NOBODY))
                peers = (rank for rank in new if rank != state.rank)
                if not are_innocent(missing) or any(all(rank not in met for met in earlier.values()) for rank in peers):
                    return True
            earlier[id(members)] = members
    return False


def _is_victim(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    if state.device_error:
        return False  # its calls fail too, with errors that do not say why
    if ending.raised and ending.raised.from_comm:
        return True
    if state.told_to_end_at is not None and state.told_to_end_at <= ending.at:
        return not _singled_out(snapshot, state, state.told_to_end_at)
    if ending.raised and device_error(ending.raised.message):
        return False
    if _swept_up(snapshot, ending) or deadlines.given_up(snapshot, state, ending):
        return True
    # Ray ends a worker from its main thread, with status 1, while the job's own thread is still waiting.
    if (
        ending.exit_code
        and not ending.stack
        and any(t.blocked and not t.main_thread and not wait_graph.is_listener(t) for t in state.history.unfinished)
    ):
        return True
    # On nccl2, the thread that makes the next call may be the one that finds the timeout.
    by_backend = ending.native_thread or any(task.blocked and task.stream for task in state.history.unfinished)
    if ending.signal == "SIGABRT" and by_backend and _aborted_over_a_call(snapshot, state, ending):
        return True
    # Its last call failed, and it went down with an error of its own making.
    calls = [task for task in state.tasks[-4:] if task.op != "destroy"]
    return bool(calls) and calls[-1].state is State.FAILED and ending.signal != "SIGKILL"


def _swept_up(snapshot: Snapshot, ending: Ending) -> bool:
    """mpiexec kills the other ranks, unseen, the moment that one has crashed or given up waiting."""
    if ending.signal not in _FROM_OUTSIDE and not ending.vanished:
        return False
    job = _job(snapshot)
    gave_up = any(0 <= ending.at - at < _TEARDOWN for at in _nearest(job.timeouts, ending.at))
    return gave_up or any(abs(ending.at - at) < 1.0 for at in _nearest(job.crashes, ending.at))


def _nearest(times: list[float], at: float) -> list[float]:
    """The last up to `at`, and the first after it."""
    after = bisect_right(times, at)
    return times[max(after - 1, 0) : after + 1]


def _aborted_over_a_call(snapshot: Snapshot, state: RankState, ending: Ending) -> bool:
    """gloo aborts from its own thread when a peer misbehaves. NCCL's watchdog does on a timeout or a lost peer, but
    also on an error of the rank's own device, which is all that is left if neither can have happened."""
    tasks = state.history.unfinished
    running = [task for task in streams.recorded(state).front if not task.queued]
    if state.history.failed or not all(task.stream for task in tasks):
        return True
    if any(ending.at - task.issued_at >= _SHORTEST_TIMEOUT for task in running):
        return True
    unseen = len(snapshot.ranks) < snapshot.size
    lost = _job(snapshot).hosts > 1 or _job(snapshot).first_ending < ending.at
    return bool(tasks) and (unseen or lost)


def _singled_out(snapshot: Snapshot, state: RankState, told_at: float) -> bool:
    """Told to end while all was well, and while the ranks that needed it were told nothing."""
    if _job(snapshot).told_to_end > 1:
        return False
    for other in snapshot.ranks.values():
        troubled = [task.changed_at for task in other.history.failed] + ([other.ending.at] if other.ending else [])
        if other is not state and min(troubled, default=told_at) < told_at:
            return False
    return snapshot.now - told_at >= _SHUTDOWN and bool(wait_graph.left_waiting(snapshot, state.rank))


def verdict(snapshot: Snapshot, culprits: Sequence[int], first: RankState, ending: Ending, since: float) -> Verdict:
    blamed = set(culprits)
    waiting = [task for task in wait_graph.left_waiting(snapshot, first.rank) if task.rank not in blamed]
    last = next((task for task in reversed(first.tasks) if task.op != "destroy"), None)
    frame = innermost(ending.stack)
    has_faulted = bool(first.device_error or (ending.raised and _is_fault_of_a_kernel(ending.raised.message)))
    details = [Detail(f"Its GPU had faulted, with CUDA error {first.device_error}.")] if first.device_error else []
    if ending.raised and len(str(ending.raised)) > 60:
        details.append(Detail(shorten(str(ending.raised), 400)))
    if frame:
        details.append(source.excerpt(snapshot.sources, f"Rank {first.rank} ended at", frame))
        if len(readable(ending.stack)) > 2 or frame != ending.stack[-1]:
            details.append(Detail(f"Stack: {wording.trace(ending.stack)}"))
    elif last:
        details.append(Detail(f"Its last call was {last.spelled} at {wording.where(last.stack)}."))
    files = dict.fromkeys(frame.file for frame in (last.stack if last else ())[::-1] if frame.is_user)
    silent = ending.exit_code and not frame
    guesses = [found for file in files for found in source.bare_exits(snapshot.sources, file)][:2] if silent else []
    details += [source.excerpt(snapshot.sources, "It may have ended at", guess) for guess in guesses]
    deed = _deed(ending, len(culprits))
    needing = {task.rank for task in waiting}
    return Verdict(
        "died",
        f"{ranks(culprits)} {deed}" + (f"; {ranks(needing)} still needed {_it(culprits)}" if needing else ""),
        proven=True,
        culprits=tuple(culprits),
        sites=wording.sites(
            [
                *wording.inside_out(first.rank, ending.stack)[:2],
                *((first.rank, guess) for guess in guesses),
                *wording.lines_of([*([last] if last and not frame else []), *waiting]),
            ]
        ),
        since=since,
        waiting=_still_waiting(snapshot, waiting),
        heading=wording.heading(waiting[0]) if waiting else "",
        calls=(*wording.rows(waiting), CallRow(tuple(culprits), shorten(deed, 40), wording.where(ending.stack))),
        details=tuple(details),
        advice=_FAULTED if has_faulted else _advice(ending),
    )


def _is_fault_of_a_kernel(message: str) -> bool:
    return "CUDA error" in device_error(message) and "out of memory" not in message


def _it(culprits: Sequence[int]) -> str:
    return "it" if len(culprits) == 1 else "them"


def _still_waiting(snapshot: Snapshot, tasks: list[CommTask]) -> tuple[int, ...]:
    return tuple(sorted(task.rank for task in tasks if task.is_open and not snapshot.ranks[task.rank].ending))


def _deed(ending: Ending, count: int) -> str:
    if ending.raised and ending.raised.type != "SystemExit":
        return f"raised {shorten(str(ending.raised), 60)}"
    if ending.signal:
        crashed = ending.signal in _CRASHES
        return (
            f"crashed with {ending.signal}"
            if crashed
            else f"{'was' if count == 1 else 'were'} killed by {ending.signal}"
        )
    if ending.vanished:
        return "vanished without a word"
    return "exited" if ending.exit_code is None else f"exited with code {ending.exit_code}"


def _advice(ending: Ending) -> str:
    if ending.signal or ending.vanished:
        crash = "Native code crashed under this line; run it under a debugger, or read its core file."
        return _ADVICE.get(ending.signal or "SIGKILL", crash if ending.stack else _ADVICE["SIGTERM"])
    if ending.raised and ending.raised.type != "SystemExit":
        return "Fix this exception. The other ranks' errors and timeouts follow from it."
    return "Decide on all ranks together when to stop, for example with an all_reduce of a flag."
