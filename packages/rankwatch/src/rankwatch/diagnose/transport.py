"""By the clock: every member made the call, with matching arguments, and it does not finish."""

from __future__ import annotations

from rankwatch.diagnose import waits, wording
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.task import CommTask, State
from rankwatch.text import names, ranks
from rankwatch.verdict import Detail, Verdict

RANKWATCH_API = 1

_FRESH = 5.0
_NETWORK = "Check the network between these hosts: links, firewalls, and the interface that the backend chose."
_DEVICE = "Check the GPUs and their links (nvidia-smi, dmesg, NCCL_DEBUG=INFO). A kernel that hangs looks the same."


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    for task in (*waits.overdue(snapshot), *_last_failures(snapshot)):
        if task.peers and all(waits.issued(snapshot, task, peer) for peer in task.peers):
            states = [snapshot.ranks[rank] for rank in (task.rank, *task.peers)]
            calls = [(state, state.task_at(task.channel, task.seq)) for state in states]
            if all(_did_its_part(snapshot, state, call, task) for state, call in calls) and not _came_too_late(calls):
                return _verdict(snapshot, task, [call for _, call in calls if call])
    return None


def _last_failures(snapshot: Snapshot) -> list[CommTask]:
    """Failures after which the rank has finished no other call on that group."""
    found = []
    for state in snapshot.ranks.values():
        for task in state.history.failed[:1]:
            later = (other for other in state.tasks if other.index > task.index and other.channel == task.channel)
            if not task.timed and all(other.state is not State.FINISHED for other in later):
                found.append(task)
    return sorted(found, key=lambda task: task.changed_at)


def _came_too_late(calls: list[tuple[RankState, CommTask | None]]) -> bool:
    """Whether one rank had given the call up before another of its host made it."""
    made = [(state.host, call) for state, call in calls if call]
    failed = [(host, call.changed_at) for host, call in made if call.state is State.FAILED]
    return any(call.issued_at > at for host, call in made for there, at in failed if there == host)


def _did_its_part(snapshot: Snapshot, state: RankState, call: CommTask | None, task: CommTask) -> bool:
    if task.state is State.FAILED:
        first, told = snapshot.ranks[task.rank].ending, state.told_to_end_at
        if first and told is not None and first.at < told and call and (call.is_open or call.state is State.FAILED):
            return True  # it was still in the call when the launcher saw the other's timeout, and ended the job
        went = [state.told_to_end_at, state.ending.at if state.ending else None, *state.closed.values()]
        failed_first = call is not None and call.state is State.FAILED and state.told_to_end_at is None
        return failed_first or all(at is None or at > task.changed_at + waits.MOMENT for at in went)
    if state.stopped or state.ending:
        return False
    if call is None or not (call.is_open or call.blocked):
        return True
    # An open task on a rank that has stopped polling may have finished long ago.
    observed = call.blocked or snapshot.now - state.polled_at < _FRESH
    waited = snapshot.now - call.issued_at >= snapshot.stall_after
    return observed and waited and not any(waits.queued_behind(state, call))


def _verdict(snapshot: Snapshot, task: CommTask, calls: list[CommTask]) -> Verdict:
    name = task.op_name
    failed = task.state is State.FAILED
    outcome = "it failed" if failed else f"it has not finished in {wording.seconds(waits.waited_for(snapshot, task))}"
    done = [call.rank for call in calls if call.state is State.FINISHED]
    endings = (snapshot.ranks[call.rank].ending for call in calls)
    errors = [str(ending.raised) for ending in endings if ending and ending.raised]
    # First those on which it is stuck: in a large group, they are the few to look at.
    stuck_first = sorted(calls, key=lambda call: (call.state is State.FINISHED, call.rank))
    hosts = [*filter(None, dict.fromkeys(snapshot.ranks[call.rank].host for call in stuck_first))]
    where = f" on {names('host', hosts)}" if len(hosts) > 1 else ""
    return Verdict(
        "transport",
        f"{ranks(call.rank for call in calls)}{where} all started {name}, and {outcome}",
        sites=wording.sites(wording.lines_of(calls)),
        since=task.changed_at if failed else max(call.issued_at for call in calls),
        waiting=tuple(sorted(call.rank for call in calls if call.is_open)),
        heading=wording.heading(task),
        calls=wording.rows(calls),
        details=(*([Detail(f"It finished on {ranks(done)}.")] if done else []), *map(Detail, errors[:1])),
        advice=_DEVICE if task.stream else _NETWORK,
        hosts=tuple(hosts),
    )
