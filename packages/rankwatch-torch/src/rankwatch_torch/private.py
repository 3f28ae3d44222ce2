"""Every use of torch's private names, so that a new release of torch is checked in one place."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
_C: Any = torch._C

CREATE_GROUP = "_new_process_group_helper"
ABORT_GROUP = "_abort_process_group"
START_BATCH = "_start_coalescing"
END_BATCH = "_end_coalescing"
START_ESTIMATE = "_start_time_estimate"
END_ESTIMATE = "_end_time_estimate"
FUNCTIONAL = "_c10d_functional"


def members_of(group: object) -> list[int] | None:
    """Global ranks in the group's order, or None for a group that c10d has not registered."""
    ranks: dict[int, int] | None = c10d._world.pg_group_ranks.get(group)
    return sorted(ranks, key=ranks.__getitem__) if ranks else None


def backends_of(group: object) -> dict[str, str]:
    """The group's backend for each type of device."""
    config: str = c10d._world.pg_backend_config.get(group, "")
    return {device: backend for device, _, backend in (pair.partition(":") for pair in config.split(","))}


def estimating_backends() -> list[type]:
    backends = _C._distributed_c10d.Backend.__subclasses__()
    return [backend for backend in backends if {START_ESTIMATE, END_ESTIMATE} <= vars(backend).keys()]


def library(namespace: str) -> Any:
    return torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]


def add_kernel(library: Any, name: str, decorate: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put `decorate(the op)` in the path of every call of an op. It gets the dispatch keys first, then the arguments.

    BackendSelect lies below autograd, tracing and tensor subclasses, and unlike them is never skipped.
    """
    op = getattr(getattr(torch.ops, library.ns), name).default
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def run(keys: Any, *args: object) -> Any:
        return op.redispatch(keys & below, *args)

    kernel = decorate(run)
    hide_from_compiler(kernel)
    library.impl(name, kernel, "BackendSelect", with_keyset=True)


def remove_kernels(library: Any) -> None:
    library._destroy()


def hide_from_compiler(function: Any) -> None:
    """Keep torch.compile from tracing into a function, and from compiling it when it is called."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True


def plain_tensors() -> Any:
    """A context in which reading a tensor's size runs no `__torch_function__` of the job's."""
    return _C.DisableTorchFunction()


def is_fake(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def backward_pass() -> int | None:
    """The identity of the backward pass that this thread works on."""
    number: int = _C._current_graph_task_id()
    return None if number < 0 else number


def at_end_of_backward(callback: Callable[[], Any]) -> None:
    hide_from_compiler(callback)
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def runs_backward(frame: FrameType) -> bool:
    return frame.f_code is torch.autograd.graph._engine_run_backward.__code__
