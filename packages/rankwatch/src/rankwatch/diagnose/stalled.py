"""By the clock: a live rank is outside communication, on its host or on its device, while others wait for it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial

from rankwatch.diagnose import source, streams, wait_graph, wording
from rankwatch.diagnose.memo import per_object
from rankwatch.frameworks import LOADER, LOADER_FETCH, LOADER_WORKER, UNSEEN_TRAFFIC
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import RankState, Snapshot, ThreadStack
from rankwatch.stack import Stack, innermost
from rankwatch.task import CommTask, State
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Detail, Verdict

RANKWATCH_API = 1

_UNSEEN_CALL = re.compile(
    r"store\w*(\(\))?\.(wait|get|multi_get|queue_pop)\("
    r"|(comm|\.native)\w*\.(barrier|bcast|(all)?(reduce|gather)|scatter|alltoall|send|recv|probe)\w*\(",
    re.IGNORECASE,
)
_ADVICE = "If this step is meant to take so long, raise --stall-after. Otherwise fix what it waits for."
_KERNEL = "Look at the kernels launched before this call: CUDA_LAUNCH_BLOCKING=1 shows which. Then check that GPU."


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    overdue = wait_graph.overdue(snapshot)
    absent = _absent(snapshot, overdue) if overdue else []
    if not absent:
        return None
    communicates = per_object(partial(_communicates, snapshot))
    states = (snapshot.ranks[rank] for rank in absent)
    outside = [
        s.rank for s in states if s.stopped or streams.not_reached(snapshot, s) or not communicates(_main_stack(s))
    ]
    first = snapshot.ranks[(outside or absent)[0]]
    tasks = [
        task
        for task in overdue
        if wait_graph.is_peer(snapshot, task, first.rank) and _is_awaited(snapshot, first, task)
        if _is_idle(snapshot, first, ()) or _is_idle(snapshot, first, wait_graph.background(snapshot, task))
    ]
    if call := None if first.stopped else streams.not_reached(snapshot, first):
        return _on_its_device(snapshot, outside, call, tasks)
    return _stalled(snapshot, outside, tasks) if outside else _unseen(snapshot, absent, tasks)


def _absent(snapshot: Snapshot, overdue: list[CommTask]) -> list[int]:
    suspects = frozenset(rank for rank, state in snapshot.ranks.items() if _is_end_of_chain(snapshot, state))
    if not suspects:
        return []
    suspects_in = per_object(suspects.intersection)
    # Ranks at one place, with the same traffic on the side, have the same view of those that they wait for.
    views: dict[object, tuple[CommTask, list[str]]] = {}
    for task in overdue:
        if suspects_in(wait_graph.members(snapshot, task)):
            side = wait_graph.background(snapshot, task)
            place = (task.channel, task.seq, task.peer)
            views.setdefault((place, snapshot.ranks[task.rank].stopped, frozenset(side)), (task, side))
    on_any_side = frozenset(group for _, side in views.values() for group in side)
    idle = {rank for rank in suspects if _is_idle(snapshot, snapshot.ranks[rank], on_any_side)}
    absent = []
    for task, side in views.values():
        for rank in idle & wait_graph.members(snapshot, task):
            if _is_awaited(snapshot, snapshot.ranks[rank], task) and _is_idle(snapshot, snapshot.ranks[rank], side):
                absent.append(rank)
                idle.remove(rank)
    return sorted(absent)


def _is_end_of_chain(snapshot: Snapshot, state: RankState) -> bool:
    """One that waits is not, unless it waits on the side while its main thread is elsewhere."""
    if state.ending or state.stopped:
        return not state.ending
    if streams.not_reached(snapshot, state):
        return True  # though calls from its other streams may wait for those who wait for it
    return not any(
        wait_graph.holds_up(own) or own.blocked or not own.is_message for own in wait_graph.waits(snapshot, state)
    )


def _is_idle(snapshot: Snapshot, state: RankState, ignoring: Iterable[str]) -> bool:
    return wait_graph.idle_for(snapshot, state, ignoring) >= snapshot.stall_after


def _is_awaited(snapshot: Snapshot, state: RankState, task: CommTask) -> bool:
    if state.stopped:  # it may be frozen in the middle of the very call
        return not snapshot.ranks[task.rank].stopped
    own = state.task_at(task.channel, task.seq) if task.stream else None
    return (
        streams.is_behind_a_kernel(snapshot, state, own)
        if own
        else wait_graph.issued(snapshot, task, state.rank) is False
    )


def _main_stack(state: RankState) -> Stack:
    return next((thread.stack for thread in state.stacks if thread.pid == state.pid and thread.main), ())


def _communicates(snapshot: Snapshot, stack: Stack) -> bool:
    if not stack:
        return False
    in_library = any(UNSEEN_TRAFFIC.search(frame.file) for frame in stack[-3:])
    return in_library or _UNSEEN_CALL.search(source.line_at(snapshot.sources, stack[-1])) is not None


def _worker(state: RankState) -> ThreadStack | None:
    """The DataLoader worker that is in the middle of a sample, if the rank waits for a batch."""
    if not any(LOADER.search(frame.file) for frame in _main_stack(state)):
        return None
    # A worker is a child process, or else a thread.
    children = [thread for thread in state.stacks if thread.main == (thread.pid != state.pid)]
    for marker in (LOADER_FETCH, LOADER_WORKER):
        for thread in children:
            depth = max((n for n, frame in enumerate(thread.stack) if marker.search(frame.file)), default=None)
            # A forked worker's stack begins with its parent's.
            if depth is not None and (marker is LOADER_FETCH or any(frame.is_user for frame in thread.stack[depth:])):
                return ThreadStack(thread.pid, thread.stack[depth:])
    return None


def _stalled(snapshot: Snapshot, culprits: list[int], tasks: list[CommTask]) -> Verdict:
    state = snapshot.ranks[culprits[0]]
    stack, worker = _main_stack(state), _worker(state)
    last = state.tasks[-1] if state.tasks else None
    waiting = wait_graph.behind(snapshot, culprits)
    deed = "stopped" if state.stopped else "waiting for its DataLoader" if worker else "busy outside communication"
    if not state.tasks and not state.stopped:
        deed = f"busy before {tasks[0].op_name if tasks[0].op == 'init' else 'its first call'}"
    details = []
    if worker and (frame := innermost(worker.stack)):
        details.append(source.excerpt(snapshot.sources, f"Its DataLoader worker (pid {worker.pid}) is at", frame))
        details.append(Detail(f"Worker's stack: {wording.trace(worker.stack)}"))
    elif frame := innermost(stack):
        details.append(source.excerpt(snapshot.sources, f"Rank {state.rank} is at", frame))
    if stack:
        details.append(Detail(f"Rank {state.rank}'s stack: {wording.trace(stack)}"))
    elif last:
        details.append(Detail(f"Its stack could not be read. Its last call was at {wording.where(last.stack)}."))
    side_threads = [thread.stack for thread in state.stacks if thread.pid == state.pid and not thread.main]
    busy = [frame for other in side_threads if (frame := innermost(other)) and frame.is_user]
    if busy:
        details.append(Detail(f"Its other threads: {', '.join(map(str, dict.fromkeys(busy[:3])))}"))
    own = wording.inside_out(state.rank, stack)
    places = [*(wording.inside_out(state.rank, worker.stack)[:2] if worker else ()), *own[:2]]
    places += [*((state.rank, frame) for frame in busy[:2]), *own[2:]]
    places += wording.lines_of([*([last] if last and not stack else []), *tasks])
    where: dict[str, list[int]] = {}
    line_of = per_object(wording.where)
    for rank in culprits:
        where.setdefault(line_of(_main_stack(snapshot.ranks[rank])), []).append(rank)
    duration = wording.seconds(wait_graph.waited_for(snapshot, tasks[0]))
    return Verdict(
        "stalled",
        f"{ranks(culprits, 'is', 'are')} {deed}; {ranks(waiting, 'has', 'have')} waited {duration}",
        culprits=tuple(culprits),
        sites=wording.sites(places),
        since=tasks[0].awaited_at,
        waiting=waiting,
        heading=wording.heading(tasks[0]),
        calls=(
            *wording.rows(tasks),
            *(
                CallRow(tuple(same), "stopped" if state.stopped else "not arrived", line)
                for line, same in where.items()
            ),
        ),
        details=tuple(details),
        advice=f"Continue it with `kill -CONT {state.pid}`, or detach its debugger." if state.stopped else _ADVICE,
    )


def _on_its_device(snapshot: Snapshot, absent: list[int], call: CommTask, tasks: list[CommTask]) -> Verdict:
    state = snapshot.ranks[call.rank]
    calls = [own for rank in absent if (own := streams.not_reached(snapshot, snapshot.ranks[rank]))]
    culprits = tuple(own.rank for own in calls)
    waiting = wait_graph.behind(snapshot, culprits)
    finished = (task for task in reversed(state.tasks) if task.stream and task.state is State.FINISHED)
    earlier = next((task for task in finished if task.index < call.index), None)
    details = [Detail(f"Its GPU has finished its call at {wording.where(earlier.stack)}.")] if earlier else []
    if frame := innermost(call.stack):
        details.append(source.excerpt(snapshot.sources, f"Rank {call.rank}'s GPU has not reached", frame))
    deed = f"has faulted with CUDA error {state.device_error}" if state.device_error else "is busy or hung"
    duration = wording.seconds(wait_graph.waited_for(snapshot, tasks[0]))
    return Verdict(
        "stalled",
        f"the GPU of {ranks(culprits)} {deed} before {call.op_name}; {ranks(waiting, 'has', 'have')} waited {duration}",
        culprits=culprits,
        sites=wording.sites([*wording.lines_of([call, *filter(None, [earlier]), *tasks])]),
        since=tasks[0].awaited_at,
        waiting=waiting,
        heading=wording.heading(tasks[0]),
        calls=(*wording.rows(tasks), CallRow(culprits, "not reached on the GPU", wording.where(call.stack))),
        details=tuple(details),
        advice=_KERNEL,
    )


def _unseen(snapshot: Snapshot, absent: list[int], tasks: list[CommTask]) -> Verdict:
    rank = absent[0]
    stack = _main_stack(snapshot.ranks[rank])
    waiting = wait_graph.behind(snapshot, absent)
    return Verdict(
        "unknown",
        f"{ranks(absent, 'is', 'are')} in a call that rankwatch cannot see{wording.and_waiting(waiting, absent)}",
        sites=wording.sites([*wording.inside_out(rank, stack), *wording.lines_of(tasks)]),
        since=tasks[0].awaited_at,
        waiting=waiting,
        heading=wording.heading(tasks[0]),
        calls=wording.rows(tasks),
        details=(Detail(f"Rank {rank}'s stack: {wording.trace(stack)}"),),
        advice="Store waits and libraries with their own NCCL binding bypass the journal. Find whom it waits for.",
    )
