"""From a description of a call to the call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from rankwatch import Group, Recv, Send, Task
from rankwatch.backend import Request


def lengths(request: Request, rank: int, size: int) -> tuple[int | None, int | None]:
    """The elements of a member's input and output; None for one that it lacks. A call in place has only an output."""
    count = request.count
    whole = count * size if rank == request.root else None
    return {
        "barrier": (None, None),
        "send": (count, None),
        "all_gather": (count // size, count),
        "reduce_scatter": (count, count // size),
        "gather": (count, whole),
        "scatter": (whole, count),
        "all_to_all": (count, sum(request.recv_splits) if request.recv_splits else count),
    }.get(request.op, (None, count))


def bind_batch(group: Group, requests: Sequence[Request], *, async_op: bool = False) -> Callable[[], Task | None]:
    """The call of the API that starts these messages as a batch."""
    batch = [Send(r.input, r.peer, r.tag) if r.op == "send" else Recv(r.output, r.peer, r.tag) for r in requests]
    return partial(group.batch, batch, async_op=async_op)


def bind(group: Group, request: Request, *, async_op: bool = False) -> Callable[[], Task | None]:
    """The call of the API that a request describes."""
    input, output, root, op = request.input, request.output, request.root, request.reduce_op
    arguments = {
        "all_reduce": (output, op),
        "reduce": (output, root, op),
        "broadcast": (output, root),
        "all_gather": (output, input),
        "gather": (output, input, root),
        "scatter": (output, input, root),
        "reduce_scatter": (output, input, op),
        "all_to_all": (output, input, request.recv_splits or None, request.send_splits or None),
        "send": (input, request.peer, request.tag),
        "recv": (output, request.peer, request.tag),
        "barrier": (),
    }[request.op]
    return partial(getattr(group, request.op), *arguments, async_op=async_op)
