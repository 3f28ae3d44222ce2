"""Who waits for whom, as far as the journals tell."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from rankwatch.snapshot import RankState, Snapshot
from rankwatch.task import ANY, Channel, CommTask, State

SETTLING = 0.5
"""A backend refuses a bad call at once. One that has lasted this long keeps its number."""
MOMENT = 1.0
"""A shorter wait is ordinary traffic."""


def settled(state: RankState, task: CommTask) -> bool:
    lasted = max(state.steady_for, state.polled_at - task.issued_at)
    return task.state is not State.ISSUED or state.ending is not None or lasted >= SETTLING


def takes_any_source(snapshot: Snapshot, channel: Channel) -> bool:
    """Whether messages of this channel may have gone to receives that name no source, and so bear other numbers."""
    receiver = snapshot.ranks.get(channel.destination)
    return receiver is not None and receiver.count(channel._replace(source=ANY)) > 0


def issued(snapshot: Snapshot, task: CommTask, peer: int) -> bool | None:
    """Whether a peer has made the call that pairs with this task. None where the journals cannot say."""
    state, channel = snapshot.ranks.get(peer), task.channel
    if state is None or channel is None or not task.seq or channel.group in snapshot.uncounted:
        return None
    if task.op == "recv" and task.peer == ANY:
        return None
    count = state.count(channel)
    if task.is_message and takes_any_source(snapshot, channel) and (task.op == "send" or count >= task.seq):
        return None
    if count >= task.seq:
        return True
    return False if state.complete and not (state.overflowed and (not count or task.op == "send")) else None


def missing(snapshot: Snapshot, task: CommTask) -> list[int]:
    return [peer for peer in task.peers if issued(snapshot, task, peer) is False]


def doubtful(snapshot: Snapshot, task: CommTask) -> list[int]:
    return [peer for peer in task.peers if issued(snapshot, task, peer) is None]


def needs(task: CommTask) -> tuple[int, ...]:
    """The peers without whose data it cannot finish on any backend. A sender may be let go early."""
    flow = task.flow
    if flow == "pairwise":
        return tuple(peer for peer in task.peers if task.elements_from(peer))
    if task.dtype and not task.count:
        return ()
    if flow == "from_root":
        return () if task.root == task.rank else (task.root,)
    if flow == "to_root":
        return task.peers if task.root == task.rank else ()
    return () if flow == "out" or (flow == "in" and task.peer == ANY) else task.peers


def is_listener(task: CommTask) -> bool:
    """A receive that a side thread keeps open may rightly wait for ever."""
    return task.op == "recv" and not task.main_thread and not task.stream


def holds_up(task: CommTask) -> bool:
    """Whether the rank's main line of work cannot get past this task."""
    return (task.blocked and task.main_thread) or bool(task.stream and (task.fence_stream or not task.is_message))


def waited_for(snapshot: Snapshot, task: CommTask) -> float:
    return 0.0 if task.awaited_at is None else snapshot.now - max(task.awaited_at, snapshot.awake_since)


def waits(snapshot: Snapshot, state: RankState, at_least: float = MOMENT) -> list[CommTask]:
    """The tasks that a live rank has waited for that long."""
    if state.ending:
        return []
    awaited = (task for task in state.history.unfinished if task.awaited_at is not None and not is_listener(task))
    return [task for task in awaited if waited_for(snapshot, task) >= at_least]


def idle_for(snapshot: Snapshot, state: RankState, ignoring: Iterable[str] = ()) -> float:
    """Seconds since the rank last issued or finished a call, on any group but those."""
    ignored = set(ignoring)
    times = [at for group, at in state.history.active.items() if group not in ignored]
    return snapshot.now - max([snapshot.awake_since, *times])


def background(snapshot: Snapshot, task: CommTask) -> list[str]:
    """Groups that a held-up rank keeps using, as for a heartbeat. Their traffic is no sign of progress."""
    recently = snapshot.now - snapshot.stall_after / 2
    active = snapshot.ranks[task.rank].history.active
    return [group for group, at in active.items() if at > recently] if holds_up(task) else []


def overdue(snapshot: Snapshot) -> list[CommTask]:
    """Each channel's oldest task that a rank has waited for past `stall_after`, while doing nothing else."""
    found: dict[tuple[int, object], CommTask] = {}
    for state in snapshot.ranks.values():
        for task in waits(snapshot, state, snapshot.stall_after):
            if holds_up(task) or idle_for(snapshot, state) >= snapshot.stall_after:
                found.setdefault((state.rank, task.channel), task)
    return sorted(found.values(), key=lambda task: task.awaited_at or 0.0)


def queued_behind(state: RankState, task: CommTask) -> Iterator[CommTask]:
    """The open tasks that must end before the device starts this one."""
    if not task.stream:
        return
    for earlier in state.history.unfinished:
        if earlier.index >= task.index:
            break
        fenced = earlier.fence_stream == task.stream and earlier.fence_index <= task.index
        # A communicator runs one call at a time, and a pair of ranks has its own for single messages.
        one_queue = (earlier.group, earlier.backend, earlier.peer) == (task.group, task.backend, task.peer)
        if earlier.stream and earlier.is_open and (fenced or (one_queue and not (earlier.batched or task.batched))):
            yield earlier


def left_waiting(snapshot: Snapshot, rank: int) -> list[CommTask]:
    """Each other rank's oldest task that this rank's absence keeps open, or has made fail."""
    found = []
    for state in snapshot.ranks.values():
        tasks = sorted((*state.history.unfinished, *state.history.failed), key=lambda task: task.index)
        shared = [task for task in tasks if rank in task.peers and not is_listener(task)]
        found += sorted(shared, key=lambda task: issued(snapshot, task, rank) is not False)[:1]
    return found


def behind(snapshot: Snapshot, culprits: Iterable[int]) -> tuple[int, ...]:
    """Every rank that waits for the culprits, directly or through others."""
    edges = {
        state.rank: {peer for task in waits(snapshot, state, 0.0) for peer in missing(snapshot, task) or task.peers}
        for state in snapshot.ranks.values()
    }
    reached = set(culprits)
    first = set(reached)
    while new := {rank for rank, peers in edges.items() if rank not in reached and peers & reached}:
        reached |= new
    return tuple(sorted(reached - first))
