"""Every use of Paddle's private names, so that a new release of Paddle is checked in one place."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import paddle

core: Any = paddle.base.core
_collective: Any = paddle.distributed.collective

START_BATCH = "_start_coalescing"
END_BATCH = "_end_coalescing"


@functools.cache
def unrecorded(owner: type, name: str) -> Callable[..., Any]:
    """A method of one of `core`'s classes, without the adapter's wrapper."""
    method: Callable[..., Any] = inspect.unwrap(getattr(owner, name))
    return method


def operators() -> tuple[Any, Any]:
    """The modules of C++ ops: the current one, and the one whose attributes come as pairs of name and value."""
    return paddle._C_ops, paddle._legacy_C_ops


def default_group() -> Any:
    """The world's group, or None before `init_parallel_env`. `destroy_process_group` leaves it in working order."""
    return _collective._group_map_by_name.get(_collective._default_group_name)


def named_groups() -> list[Any]:
    """The groups that Paddle made itself, oldest first."""
    return list(_collective._group_map_by_name.values())


def next_group() -> tuple[int, int | None]:
    """The id that `new_group` is about to give; and its place in the order, unless the job has chosen the id."""
    if _collective._custom_gid:
        return _collective._custom_gid, None
    ordinal = _collective._start_ring_id + 1
    return ordinal + max(paddle.distributed.ParallelEnv().nrings, 9), ordinal


def make_process_group(transport: str, store: Any, rank: int, size: int, id: int) -> Any:
    """A process group among its members alone, which Paddle does not register."""
    return _collective._new_process_group_impl(transport, store, rank, size, "", None, group_id=id)


def after_gradient(parameter: Any, hook: Callable[[], object]) -> None:
    """Add a hook to a parameter's gradient. Hooks run in the order of their adding, DataParallel's among them."""
    parameter._register_backward_hook(hook)


def node_of(tensor: Any) -> Any:
    """A tensor's `grad_fn`. Each read of that leaks a reference, which would keep the whole graph for ever."""
    node = tensor.grad_fn
    if node is not None:
        references = sys.getrefcount(node)
        if tensor.grad_fn is node and sys.getrefcount(node) == references + 1:
            for _ in range(2):
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def part_of(tensor: Any, start: int, count: int) -> Any:
    """Some of a tensor's elements, on the same memory. `view` would keep the shape under FLAGS_use_stride_kernel=0."""
    flat = core.DenseTensor()
    flat._share_data_with(tensor.get_tensor())
    flat._set_dims([prod(tensor.shape)])
    return core.eager.Tensor(flat._slice(start, start + count), tensor.place)


def has_memory(tensor: Any) -> bool:
    """Whether a tensor has been given its storage."""
    return bool(tensor._is_initialized())


def hide_from_compiler(folders: Iterable[str]) -> None:
    """Keep `to_static` from translating the functions in these folders."""
    core.eval_frame_skip_file_prefix(tuple(folders))


def process_group_of(group: Any) -> Any:
    """A Group's process group, without the property by which the API learns that the job uses one of its groups."""
    return group._pg


def set_process_group(group: Any, process_group: Any) -> None:
    """Give a Group the process group that runs its calls."""
    group._pg = process_group
