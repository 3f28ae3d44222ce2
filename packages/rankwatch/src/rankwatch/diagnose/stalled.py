"""By the clock: a live rank is outside communication while others wait for it."""

from __future__ import annotations

import re

from rankwatch.diagnose import source, waits, wording
from rankwatch.frameworks import LOADER, LOADER_FETCH, LOADER_WORKER, UNSEEN_TRAFFIC
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import RankState, Snapshot, ThreadStack
from rankwatch.stack import Stack, innermost
from rankwatch.task import CommTask
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Detail, Verdict

RANKWATCH_API = 1

_UNSEEN_CALL = re.compile(
    r"store\w*(\(\))?\.(wait|get|multi_get|queue_pop)\("
    r"|(comm|\.native)\w*\.(barrier|bcast|(all)?(reduce|gather)|scatter|alltoall|send|recv|probe)\w*\(",
    re.IGNORECASE,
)
_ADVICE = "If this step is meant to take so long, raise --stall-after. Otherwise fix what it waits for."


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    absent: dict[int, list[CommTask]] = {}
    for task in waits.overdue(snapshot):
        for peer in task.peers:
            if peer in snapshot.ranks and _is_stalled(snapshot, snapshot.ranks[peer], task):
                absent.setdefault(peer, []).append(task)
    if not absent:
        return None
    outside = [rank for rank in sorted(absent) if not _communicates(snapshot, snapshot.ranks[rank])]
    return _stalled(snapshot, outside, absent[outside[0]]) if outside else _unseen(snapshot, absent)


def _is_stalled(snapshot: Snapshot, state: RankState, task: CommTask) -> bool:
    if state.ending or waits.idle_for(snapshot, state, waits.background(snapshot, task)) < snapshot.stall_after:
        return False
    if state.stopped:  # it may be frozen in the middle of the very call
        return not snapshot.ranks[task.rank].stopped
    if waits.issued(snapshot, task, state.rank) is not False:
        return False
    # One that waits is not the end of the chain, unless it waits on the side while its main thread is elsewhere.
    own = waits.waits(snapshot, state)
    return not any(waits.holds_up(other) or other.blocked or not other.is_message for other in own)


def _main_stack(state: RankState) -> Stack:
    return next((thread.stack for thread in state.stacks if thread.pid == state.pid and thread.main), ())


def _communicates(snapshot: Snapshot, state: RankState) -> bool:
    stack = _main_stack(state)
    if state.stopped or not stack:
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
    waiting = waits.behind(snapshot, culprits)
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
    for rank in culprits:
        where.setdefault(wording.where(_main_stack(snapshot.ranks[rank])), []).append(rank)
    duration = wording.seconds(waits.waited_for(snapshot, tasks[0]))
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


def _unseen(snapshot: Snapshot, absent: dict[int, list[CommTask]]) -> Verdict:
    rank = min(absent)
    stack, tasks = _main_stack(snapshot.ranks[rank]), absent[rank]
    waiting = waits.behind(snapshot, absent)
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
