"""Deciding what a call means, once for each kind of call."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from rankwatch import ANY, Call
from rankwatch.record import Batches, ignoring
from rankwatch.record.tracking import HOST_BACKENDS, CallPlan, NcclTraits, PlanCache, plan_on_nccl
from rankwatch_paddle import streams
from rankwatch_paddle.record import ops
from rankwatch_paddle.record.groups import Groups, PaddleGroup

_FLOAT16 = (
    "Paddle's gloo gives wrong results when it reduces float16, and raises no error. Cast the tensor to float32 first."
)


class Plans:
    """Makes and keeps the plan of each kind of call."""

    def __init__(self, groups: Groups, batches: Batches) -> None:
        self._groups = groups
        self._batches = batches
        self._cache = PlanCache()
        self._traits = NcclTraits(waits_block=streams.waits_block())
        self.warn = functools.cache(groups.recorder.warn)

    def get(
        self, schema: ops.OpSchema, group: PaddleGroup, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> CallPlan | None:
        """The plan of a call, or None for one that is not recorded."""
        batched = group.backend == "nccl" and self._batches.current() is not None
        arguments = ops.cache_key((*args, *kwargs.values()) if kwargs else args)
        plan = self._cache.get(key := (group, schema, arguments, batched, *kwargs))
        if plan is None:
            with ignoring(AttributeError, IndexError, TypeError, ValueError):  # the call is about to refuse them
                call = ops.describe(schema, ops.bind(schema, args, kwargs), group.members, group.size)
                plan = self.of(group, call, batched)
            if plan and arguments is not None:
                self._cache.keep(key, plan)
            if plan and group.backend == "gloo":
                group.has_messages |= call.peer != ANY
                if call.dtype == "float16" and call.op in ("all_reduce", "reduce"):
                    self.warn(_FLOAT16)
        return plan if plan and self._groups.admits_call(group) else None

    def of(self, group: PaddleGroup, call: Call, batched: bool = False) -> CallPlan:
        """The plan of a call whose arguments have been read."""
        # A rank outside the group is for Paddle to refuse, and a message to oneself has both ends on one channel.
        numbered = call.op not in ("send", "recv") or bool(group.handle and call.peer not in (ANY, group.handle.rank))
        if group.backend == "nccl":
            return plan_on_nccl(group, "nccl", call, numbered, self._traits, batched)
        return CallPlan(group, group.backend, call, numbered, None, group.backend in HOST_BACKENDS)
