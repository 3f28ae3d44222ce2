"""Words for a stall."""

from __future__ import annotations

from collections.abc import Iterator

from rankwatch.diagnose import wording
from rankwatch.diagnose.memo import per_object
from rankwatch.diagnose.messages import compose
from rankwatch.diagnose.rules.stalled import DeviceStall, HostStall, Stall, UnseenWait
from rankwatch.snapshot import RankState, Snapshot
from rankwatch.stack import Frame, innermost
from rankwatch.text import ranks
from rankwatch.verdict import CallRow, Detail, Site, Verdict

_BUSY = "If this step is meant to take so long, raise --stall-after. Otherwise fix what it waits for."
_KERNEL = "Look at the kernels launched before this call: CUDA_LAUNCH_BLOCKING=1 shows which. Then check that GPU."


def describe(fault: HostStall | DeviceStall | UnseenWait, snapshot: Snapshot) -> Verdict:
    """The verdict on ranks that keep the others waiting."""
    if isinstance(fault, HostStall):
        return _on_the_host(fault, snapshot)
    return _on_the_device(fault, snapshot) if isinstance(fault, DeviceStall) else _unseen(fault)


def _have_waited(fault: Stall) -> str:
    return f"{ranks(fault.waiting, 'has', 'have')} waited {wording.seconds(fault.waited)}"


def _on_the_host(fault: HostStall, snapshot: Snapshot) -> Verdict:
    state, line_of = fault.state, per_object(wording.where)
    by_line: dict[str, list[int]] = {}
    for rank in fault.culprits:
        by_line.setdefault(line_of(snapshot.ranks[rank].main_stack), []).append(rank)
    status = "stopped" if state.stopped else "not arrived"
    return compose.verdict(
        fault,
        f"{ranks(fault.culprits, 'is', 'are')} {_activity(fault)}; {_have_waited(fault)}",
        about=fault.needed_by[0],
        sites=_host_sites(fault),
        calls=[*wording.rows(fault.needed_by), *(CallRow(tuple(same), status, line) for line, same in by_line.items())],
        details=_host_details(fault, snapshot),
        advice=f"Continue it with `kill -CONT {state.pid}`, or detach its debugger." if state.stopped else _BUSY,
    )


def _activity(fault: HostStall) -> str:
    if fault.state.stopped:
        return "stopped"
    if not fault.state.tasks:
        awaited = fault.needed_by[0]
        return f"busy before {awaited.op_name if awaited.op == 'init' else 'its first call'}"
    return "waiting for its DataLoader" if fault.worker else "busy outside communication"


def _host_sites(fault: HostStall) -> tuple[Site, ...]:
    state, worker = fault.state, fault.worker
    own = wording.inside_out(state.rank, state.main_stack)
    return wording.sites(
        [
            *(wording.inside_out(state.rank, worker.stack)[:2] if worker else ()),
            *own[:2],
            *((state.rank, frame) for frame in _other_threads(state)[:2]),
            *own[2:],
            *wording.lines_of([*(() if own else state.tasks[-1:]), *fault.needed_by]),
        ]
    )


def _host_details(fault: HostStall, snapshot: Snapshot) -> Iterator[Detail]:
    state, worker, stack = fault.state, fault.worker, fault.state.main_stack
    if worker:
        yield from compose.excerpt(snapshot, f"Its DataLoader worker (pid {worker.pid}) is at", worker.stack)
        yield Detail(f"Worker's stack: {wording.trace(worker.stack)}")
    else:
        yield from compose.excerpt(snapshot, f"Rank {state.rank} is at", stack)
    if stack:
        yield Detail(f"Rank {state.rank}'s stack: {wording.trace(stack)}")
    elif state.tasks:
        yield Detail(f"Its stack could not be read. Its last call was at {wording.where(state.tasks[-1].stack)}.")
    if threads := _other_threads(state):
        yield Detail(f"Its other threads: {', '.join(map(str, dict.fromkeys(threads[:3])))}")


def _other_threads(state: RankState) -> list[Frame]:
    """The user's lines at which its other threads are."""
    frames = (innermost(thread.stack) for thread in state.stacks if thread.pid == state.pid and not thread.main)
    return [frame for frame in frames if frame and frame.is_user]


def _on_the_device(fault: DeviceStall, snapshot: Snapshot) -> Verdict:
    call, error = fault.not_reached, fault.state.device_error
    finished = [fault.last_finished] if fault.last_finished else []
    condition = f"has faulted with CUDA error {error}" if error else "is busy or hung"
    own_row = CallRow(fault.culprits, "not reached on the GPU", wording.where(call.stack))
    return compose.verdict(
        fault,
        f"the GPU of {ranks(fault.culprits)} {condition} before {call.op_name}; {_have_waited(fault)}",
        about=fault.needed_by[0],
        sites=wording.sites(wording.lines_of([call, *finished, *fault.needed_by])),
        calls=[*wording.rows(fault.needed_by), own_row],
        details=[
            *(Detail(f"Its GPU has finished its call at {wording.where(task.stack)}.") for task in finished),
            *compose.excerpt(snapshot, f"Rank {call.rank}'s GPU has not reached", call.stack),
        ],
        advice=_KERNEL,
    )


def _unseen(fault: UnseenWait) -> Verdict:
    rank, stack, who = fault.state.rank, fault.state.main_stack, ranks(fault.absent, "is", "are")
    return compose.verdict(
        fault,
        f"{who} in a call that rankwatch cannot see{wording.and_waiting(fault.waiting, fault.absent)}",
        about=fault.needed_by[0],
        sites=wording.sites([*wording.inside_out(rank, stack), *wording.lines_of(fault.needed_by)]),
        calls=wording.rows(fault.needed_by),
        details=[Detail(f"Rank {rank}'s stack: {wording.trace(stack)}")],
        advice="Store waits and libraries with their own NCCL binding bypass the journal. Find whom it waits for.",
    )
