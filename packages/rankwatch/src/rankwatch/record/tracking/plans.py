"""What a kind of call means. An adapter works that out once, and uses it for each such call."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from rankwatch.record.groups import GroupHandle
from rankwatch.record.tracking.groups import TrackedGroup
from rankwatch.task import ANY, Call

HOST_BACKENDS = ("gloo", "mpi")
"""Those whose calls run on the host, wherever the tensors are."""

_MOST_PLANS = 1024


class StreamApi(Protocol):
    """A framework's streams. An adapter's module `streams` has these functions."""

    def current(self, device: Any = None) -> int:
        """The recorder's number for the current stream of a device, or of the current device."""

    def capturing(self) -> bool:
        """Whether the current stream is being captured into a graph."""

    def on_device(self, device: Any) -> AbstractContextManager[object]:
        """A context in which that device is current, as CUDA's events need."""


class CallPlan(NamedTuple):
    """All that follows from a call's group and arguments, whenever it is made. Compiled code reads it by name."""

    group: TrackedGroup
    backend: str
    call: Call
    numbered: bool
    """It gets a sequence number, by which it is compared with the other ranks' calls."""
    device: Any = None
    """The framework's name for it, as `StreamApi` takes it."""
    is_on_host: bool = False
    is_timed: bool = False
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
        """That of its group."""
        return self.group.handle

    def take_first_use(self) -> bool:
        """Whether this call creates its group's communicator. It says so once."""
        is_first = self.connects and not self.group.is_connected
        self.group.is_connected |= self.connects
        return is_first


class NcclTraits(NamedTuple):
    """How a framework's backend uses NCCL. The defaults are for one of which nothing is known."""

    shares_communicator: bool = False
    """Single messages run on the group's communicator, as batches do. Otherwise each pair of ranks has its own."""
    connects_at_first_use: bool = False
    returns_work_when_synchronous: bool = False
    waits_block: bool = False
    """`wait()` blocks the host. There is then no watchdog thread, which would complete a Work's result."""


def plan_on_nccl(
    group: TrackedGroup,
    backend: str,
    call: Call,
    numbered: bool,
    traits: NcclTraits,
    batched: bool,
    device: Any = None,
    is_async: bool = True,
    is_known: bool = True,
) -> CallPlan:
    """The plan of a call on NCCL. `is_known` is false for an op that the adapter cannot read."""
    call.tag = 0  # NCCL pairs messages by order alone
    is_message, is_synchronous = call.peer != ANY, traits.returns_work_when_synchronous and not is_async
    if is_message and batched and not traits.shares_communicator:
        backend = "nccl+batch"  # it never pairs with a single message
    shared = is_known and (not is_message or batched or traits.shares_communicator)
    return CallPlan(
        *(group, backend, call, numbered, device),
        is_on_nccl=True,
        shared=shared,
        is_synchronous=is_synchronous,
        has_result=not is_synchronous and not traits.waits_block,
        wait_blocks=call.op == "barrier" or traits.waits_block,
        connects=shared and traits.connects_at_first_use and group.handle is not None,
    )


def split_sizes(data: Any, rows: Sequence[int] | None, size: int, elements: Callable[[Any], int]) -> tuple[int, ...]:
    """How many elements of an all_to_all's data belong to each of `size` members; one number if all get the same.

    `data` is a list of tensors, or one that is cut into these numbers of `rows`. `elements` counts a tensor's.
    """
    if isinstance(data, (list, tuple)):
        return tuple(map(elements, data))
    row = math.prod(data.shape[1:])
    return tuple(int(count) * row for count in rows or ()) or (elements(data) // size,)


class PlanCache(dict[Hashable, CallPlan]):
    """The plans of the latest kinds of call, by any key that tells the kinds apart."""

    def keep(self, key: Hashable, plan: CallPlan) -> None:
        """Store a plan, unless it has uneven splits, which are seldom the same twice."""
        if len(self) >= _MOST_PLANS:
            self.clear()
        if len(plan.call.send_splits) + len(plan.call.recv_splits) <= 2:
            self[key] = plan
