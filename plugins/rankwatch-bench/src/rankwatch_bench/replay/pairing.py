"""Whether the members' calls at one place pair, and what each learns from the others."""

from __future__ import annotations

import functools

from rankwatch.backend import REDUCING
from rankwatch_bench.replay.trace import MESSAGES, TracedCall


@functools.lru_cache(maxsize=4096)
def agreed(calls: tuple[TracedCall, ...], takes_any_message: bool = False) -> tuple[TracedCall, ...] | None:
    """The members' calls as they will run; None if they do not pair."""
    first = calls[0]
    if first.op in MESSAGES:
        send, recv = calls
        fits = takes_any_message or not send.count or (send.dtype == recv.dtype and send.count <= recv.count)
        return (send, recv.but(dtype=send.dtype, count=send.count)) if fits else None
    dtypes = {call.dtype for call in calls if call.count or any(call.recv_splits)} or {first.dtype}
    reduce_ops = {call.reduce_op for call in calls} - {""}
    if len(dtypes) > 1 or len(reduce_ops) > 1 or len({(call.op, call.root) for call in calls}) > 1:
        return None
    if any(call.send_splits for call in calls):
        even = [(call.count // len(calls),) * len(calls) for call in calls]
        given = zip(*(call.send_splits or parts for call, parts in zip(calls, even, strict=True)), strict=True)
        if any(parts != (call.recv_splits or own) for call, own, parts in zip(calls, even, given, strict=True)):
            return None
        calls = tuple(
            c if c.send_splits else c.but(send_splits=p, recv_splits=p) for c, p in zip(calls, even, strict=True)
        )
    elif len({call.count for call in calls}) > 1:
        return None
    known = {"dtype": dtypes.pop(), "reduce_op": reduce_ops.pop() if reduce_ops and first.op in REDUCING else ""}
    return tuple(call.but(**known) for call in calls)
