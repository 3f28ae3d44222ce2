"""Blocked ranks wait for each other in a cycle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from rankwatch.diagnose import align, cycles, device_cycles, fork, order, source, wait_graph, wording
from rankwatch.diagnose.cycles import Wait
from rankwatch.diagnose.sides import TIE, blame
from rankwatch.hookspecs import hookimpl
from rankwatch.snapshot import Snapshot
from rankwatch.stack import innermost
from rankwatch.task import CommTask
from rankwatch.text import ranks
from rankwatch.verdict import Verdict

RANKWATCH_API = 1

_MESSAGES = "Let one side send first, or post both calls together as a batch (batch_isend_irecv)."
_MIXED = "Each send needs its recv before either rank goes on to a collective."
_GROUPS = "Ranks that share several groups must use them in the same order."
_TAGS = "A send and its recv must carry the same tag."
_DEVICES = "Put the tensor on the same kind of device on every rank. Each kind has a backend of its own."
_BATCHES = "Without device_id, NCCL pairs a batch's messages only with a batch's. Batch both ends, or neither."
_BY_OP = {
    "connect": "A group's first call creates its communicator, which needs every member. Make it a collective.",
    "split": "With device_id, new_group splits the world's communicator. Every rank must call it, member or not.",
}


@hookimpl
def rankwatch_diagnose(snapshot: Snapshot) -> Verdict | None:
    proofs = (cycles.on_the_host, device_cycles.proven)
    for find in (*proofs, cycles.by_the_clock, device_cycles.out_of_order):
        found = find(snapshot)
        if members := cycles.cycle(found):
            return _verdict(snapshot, found, sorted(members), proven=find in proofs)
    return None


def _verdict(snapshot: Snapshot, found: Mapping[int, Wait], members: list[int], *, proven: bool) -> Verdict:
    tasks = [found[rank].task for rank in members]
    messages = [task for task in tasks if task.is_message]
    cause, culprits = "deadlock", order.out_of_order(snapshot, {rank: found[rank] for rank in members})
    summary = f"{ranks(members)} wait for each other"
    advice = _GROUPS if not messages else _MESSAGES if len(messages) == len(tasks) else _MIXED
    if facing := _facing(
        messages, lambda send, recv: send.backend != recv.backend and bool(send.stream and recv.stream)
    ):
        culprits = tuple(sorted(task.rank for task in facing))
        batched, single = sorted(facing, key=lambda task: not task.batched)
        advice = f"Rank {batched.rank}'s {batched.op} is in a batch, and rank {single.rank}'s call is not. {_BATCHES}"
    elif len({(task.group, task.op) for task in tasks}) == 1 and len(backends := _by_backend(tasks)) == 2:
        cause, culprits, advice = "mismatch", blame(list(backends.values())).culprits, _DEVICES
        (odd, few), (usual, most) = sorted(backends.items(), key=lambda side: len(side[1]))
        summary = f"{ranks(few)} called {tasks[0].op_name} on {odd}, and {ranks(most)} on {usual}"
    elif facing := _facing(messages, lambda send, recv: send.tag != recv.tag):
        cause, culprits, advice = "mismatch", tuple(sorted(task.rank for task in facing)), _TAGS
        summary = (
            f"rank {facing[0].rank} sends with tag {facing[0].tag}, and rank {facing[1].rank} expects {facing[1].tag}"
        )
    elif len(culprits) < len(members):
        rest = ranks(set(members) - set(culprits))
        summary = f"{ranks(culprits, 'is', 'are')} out of order, and in a cycle of waits with {rest}"
    advice = next((_BY_OP[task.op] for task in tasks if task.op in _BY_OP and task.backend.startswith("nccl+")), advice)
    if len(culprits) == len(members):
        advice = f"{TIE} {advice}" if len(members) == 2 else advice
    blamed = set(culprits)
    mine = next(task for task in tasks if task.rank in blamed)
    places = wording.lines_of(sorted(tasks, key=lambda task: task.rank not in blamed))
    frame = innermost(mine.waits_at or mine.stack)
    shown = [wait.task for wait in found.values()]
    verdict = Verdict(
        cause,
        summary,
        proven=proven,
        culprits=culprits,
        sites=wording.sites([*places[:2], (mine.rank, frame), *places[2:], *wording.inside_out(mine.rank, mine.stack)]),
        since=max(task.awaited_at or task.issued_at for task in tasks),
        waiting=tuple(sorted({*members, *wait_graph.behind(snapshot, members)})),
        calls=wording.rows(
            shown, with_group=len({task.group for task in shown}) > 1, with_backend=advice.endswith(_DEVICES)
        ),
        details=(source.excerpt(snapshot.sources, f"Rank {mine.rank} waits at", frame),) if frame else (),
        advice=advice,
    )
    return _with_its_reason(snapshot, verdict, mine, tasks)


def _with_its_reason(snapshot: Snapshot, verdict: Verdict, mine: CommTask, tasks: list[CommTask]) -> Verdict:
    """A cycle may be only the way in which a call that was left out shows."""
    usual = _usual_answer(snapshot, mine, tasks) if len(verdict.culprits) == 1 else None
    path = align.path_numbers()
    other = usual or next((task for task in tasks if path(task.stack) != path(mine.stack)), None)
    if other is None:
        return verdict
    why = fork.explain(snapshot.sources, mine.rank, mine.stack, other.stack, ran_before=usual is not None)
    culprits, lines = verdict.culprits, [(site.rank, wording.frame_of(site)) for site in verdict.sites]
    reasons = [(site.rank, wording.frame_of(site)) for site in why.sites]
    if why.kind != "skipped" or not why.is_explained or len(culprits) == len(tasks) or verdict.cause != "deadlock":
        waits_end = len({innermost(stack) for stack in (mine.stack, mine.waits_at or mine.stack, other.stack)})
        return replace(verdict, sites=wording.sites([*lines[:waits_end], *reasons, *lines]))
    deed = why.verb(other.op if other.is_message else "collective")
    return replace(
        verdict,
        cause="skipped",
        summary=f"{ranks(culprits)} {deed}{wording.and_waiting(set(verdict.waiting) - set(culprits), culprits)}",
        sites=wording.sites([*reasons, *lines]),
        details=why.details,
        advice=verdict.advice if verdict.advice in _BY_OP.values() else why.advice,
    )


def _usual_answer(snapshot: Snapshot, mine: CommTask, tasks: list[CommTask]) -> CommTask | None:
    """The call with which a rank last answered a message that now waits for it."""
    state = snapshot.ranks[mine.rank]
    earlier = (state.task_at(task.channel, task.seq - 1) for task in tasks if task.peer == mine.rank)
    return None if mine.is_message else next(filter(None, earlier), None)


def _by_backend(tasks: list[CommTask]) -> dict[str, list[int]]:
    """The ranks on each backend, if some of the tasks are on a device and some on the host."""
    sides: dict[str, list[int]] = {}
    for task in tasks if len({bool(task.stream) for task in tasks}) == 2 else ():
        sides.setdefault(task.backend, []).append(task.rank)
    return sides


def _facing(messages: list[CommTask], differ: Callable[[CommTask, CommTask], bool]) -> tuple[CommTask, CommTask] | None:
    """A send and a receive between the same two ranks, that differ so."""
    receives = {(task.group, task.peer, task.rank): task for task in messages if task.op == "recv"}
    for task in messages:
        other = receives.get((task.group, task.rank, task.peer))
        if task.op == "send" and other and differ(task, other):
            return task, other
    return None
