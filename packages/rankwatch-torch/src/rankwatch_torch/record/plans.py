"""Deciding what a call means. Both recorders ask here, once for each kind of call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from rankwatch import ANY, Call
from rankwatch.record import GroupHandle, Recorder
from rankwatch_torch import streams
from rankwatch_torch.record import nccl, ops
from rankwatch_torch.record.groups import Groups, TrackedGroup

_HOST_BACKENDS = ("gloo", "mpi")
_MOST_PLANS = 1024


class Plan(NamedTuple):
    """All that follows from a call's group and arguments, whenever it is made."""

    group: TrackedGroup
    backend: str
    call: Call
    numbered: bool
    device: torch.device
    is_on_host: bool
    is_timed: bool
    is_on_nccl: bool = False
    shared: bool = False
    """It runs on the group's own communicator."""
    is_synchronous: bool = False
    """It runs on the current stream, though it returns a Work."""
    has_result: bool = False
    """Its Work has a future that NCCL's watchdog completes."""
    wait_blocks: bool = True
    connects: bool = False
    """If it is the first on the group's communicator, it creates that, which needs every member."""

    @property
    def handle(self) -> GroupHandle | None:
        return self.group.handle


class Plans:
    def __init__(self, recorder: Recorder, groups: Groups) -> None:
        self._recorder = recorder
        self._groups = groups
        self._plans: dict[tuple[object, ...], Plan] = {}

    def get(self, schema: ops.OpSchema, group: Any, given: ops.Arguments, batched: bool) -> Plan | None:
        """None for a call that is not recorded."""
        tracked, recorder = self._groups.lookup(group), self._recorder
        plan = self._plans.get(key := (tracked, tracked.is_eager, schema.op, given, batched))
        if plan is None:
            plan = self._make(schema, tracked, group, given, batched)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            if len(given.send_splits) + len(given.recv_splits) <= 2:  # uneven splits are seldom the same twice
                self._plans[key] = plan
        if tracked.handle and not recorder.groups.is_open(tracked.handle):
            recorder.groups.stop_counting(tracked.handle)  # gloo lets a destroyed group work on
            return None
        return plan if plan.backend != "fake" and recorder.groups.joined else None

    def _make(
        self, schema: ops.OpSchema, tracked: TrackedGroup, group: Any, given: ops.Arguments, batched: bool
    ) -> Plan:
        handle, device = tracked.handle, given.device
        backend = tracked.backends.get(device.type, "")
        call = ops.describe(schema, given, handle.info.members if handle else ())
        numbered = handle is not None and call.peer != handle.rank and schema.is_known
        if not schema.is_known:
            self._recorder.warn(f"{schema.op} is unknown to this release; its calls are recorded, but not compared")
        if not (streams.is_nccl(backend) and device.type != "cpu"):
            on_host = device.type == "cpu" or backend in _HOST_BACKENDS
            return Plan(tracked, backend, call, numbered, device, on_host, call.op == "monitored_barrier")
        traits, is_message = nccl.traits_of(group, device, is_eager=tracked.is_eager), call.peer != ANY
        call.tag = 0  # NCCL pairs messages by order alone
        if is_message and batched and not traits.shares_communicator:
            backend = "nccl+batch"  # it never pairs with a single message
        shared = schema.is_known and (not is_message or batched or traits.shares_communicator)
        is_synchronous = traits.returns_work_when_synchronous and not given.is_async
        return Plan(
            *(tracked, backend, call, numbered, device, False, False),
            is_on_nccl=True,
            shared=shared,
            is_synchronous=is_synchronous,
            has_result=not is_synchronous and not streams.waits_block(),
            wait_blocks=call.op == "barrier" or streams.waits_block(),
            connects=shared and traits.connects_at_first_use and handle is not None,
        )


def is_first_use(plan: Plan) -> bool:
    """Whether this call creates its group's communicator. It says so once."""
    is_first = plan.connects and not plan.group.is_connected
    plan.group.is_connected |= plan.connects
    return is_first
