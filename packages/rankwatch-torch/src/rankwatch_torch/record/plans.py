"""Deciding what a call means. The Python kernels and the compiled ones ask here, once for each kind of call."""

from __future__ import annotations

from typing import Any

from rankwatch.record.tracking import HOST_BACKENDS, CallPlan, PlanCache, plan_on_nccl
from rankwatch_torch import streams
from rankwatch_torch.record import nccl, ops
from rankwatch_torch.record.groups import Groups, TorchGroup

_NO_GROUP = TorchGroup(None, {})


class Plans:
    """Makes and keeps the plan of each kind of call."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._cache = PlanCache()

    def get(self, schema: ops.OpSchema, native: Any, given: ops.OpArguments, batched: bool) -> CallPlan | None:
        """The plan of a call on c10d's group `native`, or None for a call that is not recorded."""
        group = _NO_GROUP if native is None else self._groups.lookup(native)
        plan = self._cache.get(key := (group, group.is_eager, schema.op, given, batched))
        if plan is None:
            self._cache.keep(key, plan := self._make(schema, group, native, given, batched))
        return plan if self._groups.admits_call(group) and plan.backend != "fake" else None

    def _make(
        self, schema: ops.OpSchema, group: TorchGroup, native: Any, given: ops.OpArguments, batched: bool
    ) -> CallPlan:
        device, call = given.device, ops.describe(schema, given, group.members)
        backend = group.backends.get(device.type, "")
        numbered = group.handle is not None and call.peer != group.handle.rank and schema.is_known
        if not schema.is_known:
            warning = f"{schema.op} is unknown to this release; its calls are recorded, but not compared"
            self._groups.recorder.warn(warning)
        if streams.is_nccl(backend) and device.type != "cpu":
            traits = nccl.traits_of(native, device, is_eager=group.is_eager)
            return plan_on_nccl(
                group, backend, call, numbered, traits, batched, device, given.is_async, schema.is_known
            )
        is_on_host = device.type == "cpu" or backend in HOST_BACKENDS
        return CallPlan(group, backend, call, numbered, device, is_on_host, is_timed=call.op == "monitored_barrier")
