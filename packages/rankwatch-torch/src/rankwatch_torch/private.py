"""Every use of torch's private names, so that a new release of torch is checked in one place."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from types import CodeType
from typing import Any

import torch

c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
_C: Any = torch._C
GradBucket: Any = _C._distributed_c10d.GradBucket
_INTRUSIVE_PTR_TARGET_SIZE = 16

CREATE_GROUP = "_new_process_group_helper"
ABORT_GROUP = "_abort_process_group"
START_BATCH = "_start_coalescing"
END_BATCH = "_end_coalescing"
START_ESTIMATE = "_start_time_estimate"
END_ESTIMATE = "_end_time_estimate"
FUNCTIONAL = "_c10d_functional"
WAIT_OPS = ("wait_tensor", "wait_tensors")
BATCH_OPS = ("batch_p2p_ops",)
EAGER_CONNECT = "eager_connect_single_device"
START_GROUP = "_group_start"
END_GROUP = "_group_end"


def members_of(group: object) -> list[int] | None:
    """Global ranks in the group's order, or None for a group that c10d has not registered."""
    ranks: dict[int, int] | None = c10d._world.pg_group_ranks.get(group)
    return sorted(ranks, key=ranks.__getitem__) if ranks else None


def backends_of(group: object) -> dict[str, str]:
    """The group's backend for each type of device."""
    config: str = c10d._world.pg_backend_config.get(group, "")
    return {device: backend for device, _, backend in (pair.partition(":") for pair in config.split(","))}


def is_imported() -> bool:
    """Whether the import of torch.distributed has come to its end."""
    return "init_process_group" in vars(sys.modules["torch.distributed"])


def default_store() -> Any:
    """The store of the default group."""
    return c10d._get_default_store()


def live_groups() -> Collection[Any]:
    """The groups that c10d knows. `destroy_process_group()` empties it."""
    groups: Collection[Any] = c10d._pg_map
    return groups


def named_groups() -> list[Any]:
    """The groups that c10d made itself, oldest first."""
    return list(c10d._world.pg_names)


def backend_on_cpu(group: Any) -> Any:
    """The object that runs the group's calls on the CPU."""
    return backend_on(group, torch.device("cpu"))


class _Names(dict[Any, str]):
    """The profiler and the execution trace look up the name of every group."""

    def __missing__(self, group: Any) -> str:
        if group not in live_groups():
            raise KeyError(group)
        return str(group.group_name)


def has_nccl2() -> bool:
    """Whether `nccl` means `nccl2`, which by default connects a group at its creation, on a GPU that it guesses."""
    return hasattr(c10d, "ProcessGroupNCCL") and hasattr(c10d.ProcessGroupNCCL.Options, "lazy_init")


def nccl_options() -> Any:
    """The options for a group whose communicator is made at its first call."""
    options = c10d.ProcessGroupNCCL.Options()
    if has_nccl2():
        options.lazy_init = True
    return options


def bind_group(group: Any, device: torch.device) -> None:
    """Choose the one GPU that `nccl2` serves. It holds from the group's first call on."""
    group.bound_device_id = group._get_backend(device).bound_device_id = device


def make_group(
    store: Any,
    name: str,
    title: str,
    members: Sequence[int],
    rank: int,
    transports: Mapping[str, str],
    timeout: timedelta,
) -> Any:
    """Make a group among its members alone. `new_group` needs a default group, and with eager NCCL every rank."""
    dist: Any = torch.distributed
    group, kinds = dist.ProcessGroup(store, rank, len(members)), dist.ProcessGroup.BackendType
    for device, transport in transports.items():
        place = (dist.PrefixStore(f"{device}/", store), rank, len(members))
        if transport == "gloo":
            kind, backend = kinds.GLOO, dist.ProcessGroupGloo(*place, timeout=timeout)
            backend.options.global_ranks_in_group, backend.options.group_name = list(members), name
        else:
            options = nccl_options()
            options.global_ranks_in_group, options.group_name, options._timeout = list(members), name, timeout
            kind, backend = kinds.NCCL, dist.ProcessGroupNCCL(*place, options)
        group._register_backend(torch.device(device), kind, backend)
        group._set_default_backend(kind)
    group._set_group_name(name)
    group._set_group_desc(title)
    # Everywhere but in pg_names. c10d hashes its length into the names of later groups, on members and others alike.
    world, config = c10d._world, ",".join(map(":".join, transports.items()))
    if not isinstance(c10d._pg_names, _Names):
        c10d._pg_names = _Names(c10d._pg_names)
    world.pg_map[group] = (config if len(transports) > 1 else transport, store)
    world.pg_backend_config[group] = config
    world.pg_group_ranks[group] = {member: place for place, member in enumerate(members)}
    world.pg_to_tag[group] = f"ptd:{name}"
    world.tags_to_pg[f"ptd:{name}"] = [group]
    c10d._register_process_group(name, group)
    return group


def destroy_group(group: Any) -> None:
    """Undo `make_group`. `destroy_process_group()` forgets such a group, and does not shut it down."""
    group.shutdown()
    if group not in live_groups():
        return
    world = c10d._world
    world.tags_to_pg.pop(world.pg_to_tag[group], None)
    for table in (world.pg_map, world.pg_backend_config, world.pg_group_ranks, world.pg_to_tag):
        del table[group]
    c10d._unregister_process_group(group.group_name)


def silent_group(size: int) -> Any:
    """Rank 0 of a group that sends nothing, and that c10d has not registered."""
    dist: Any = torch.distributed
    group, kind = dist.ProcessGroup(dist.HashStore(), 0, size), dist.ProcessGroup.BackendType.CUSTOM
    fake = _C._distributed_c10d.FakeProcessGroup
    group._register_backend(torch.device("cpu"), kind, getattr(fake, "_create_internal", fake)(0, size))
    return group


def _method(*names: str) -> Any:
    """The first of these that this release has. The later names are older."""
    return next(getattr(c10d.ProcessGroup, name) for name in names if hasattr(c10d.ProcessGroup, name))


all_gather = _method("all_gather_single", "_allgather_base")
reduce_scatter = _method("reduce_scatter_single", "_reduce_scatter_base")
all_to_all = _method("all_to_all_single", "alltoall_base")


def backends_with(*methods: str) -> list[type]:
    """The classes of backends that define these methods themselves."""
    base = _C._distributed_c10d.Backend
    return [backend for backend in (base, *base.__subclasses__()) if {*methods} <= vars(backend).keys()]


def backend_on(group: Any, device: torch.device) -> Any:
    """The object that runs the group's calls on a device, without the wrapper of TORCH_DISTRIBUTED_DEBUG."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def requested_backends(backend: object) -> dict[str, str]:
    """What `backends_of` will say of a group that is made with this argument."""
    return {**c10d.BackendConfig(backend).get_device_backend_map()}


def op_arguments(namespace: str) -> dict[str, list[str]]:
    """The names of the arguments of each op of a namespace, by `name` or `name.overload`."""
    found = {}
    for qualified in _C._dispatch_get_all_op_names():
        if qualified.startswith(f"{namespace}::"):
            name = qualified.partition("::")[2]
            found[name] = [argument.name for argument in _overload(namespace, name)._schema.arguments]
    return found


def functional_ops(names: Sequence[str]) -> list[str]:
    """Those of these functional ops that this release has."""
    return [name for name in names if hasattr(getattr(torch.ops, FUNCTIONAL), name)]


def _overload(namespace: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def reduce_op_number(boxed: Any) -> int:
    """The RedOpType of the ReduceOp that a Python kernel is given.

    torch 2.8 and 2.9 have no method for it, and ranks must agree on it whichever recorder they run. So it is read where
    it lies in those releases: a pybind object points to a Capsule, which points to the ReduceOp.
    """
    if hasattr(boxed, "op"):
        return int(boxed.op())
    capsule, pointer = boxed.capsule, ctypes.c_size_t.from_address
    reduce_op = pointer(pointer(id(capsule) + object.__basicsize__).value).value
    return ctypes.c_uint8.from_address(reduce_op + _INTRUSIVE_PTR_TARGET_SIZE).value


def class_of(boxed: Any) -> str:
    """The name of the C++ class of an object that a kernel is given or returns."""
    return str(boxed._type().qualified_name())


def current_device() -> int:
    """`torch.cuda.current_device()` without its checks, which cost more than it does."""
    return int(_C._cuda_getDevice())


def current_stream(device: int) -> tuple[int, int]:
    """The id and device of a device's current stream, or with -1 of the current device's."""
    return _C._cuda_getCurrentStream(device)[:2]  # type: ignore[no-any-return]


def stream_handle(stream_id: int, device: int) -> int:
    """The cudaStream_t of one of torch's streams."""
    make: Any = torch.cuda.Stream
    return int(
        make(stream_id=stream_id, device_index=device, device_type=int(_C._autograd.DeviceType.CUDA)).cuda_stream
    )


def library(namespace: str) -> Any:
    """A library for `add_kernel` to add the kernels of a namespace's ops to."""
    return torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]


def add_kernel(
    library: Any,
    name: str,
    decorate: Callable[[Callable[..., Any]], Callable[..., Any]],
    is_replaced: Callable[[], bool | None] = bool,
) -> None:
    """Put `decorate(the op)` in the path of every call of an op. It gets the dispatch keys first, then the arguments.

    BackendSelect lies below autograd, tracing and tensor subclasses, and unlike them is never skipped. `is_replaced` is
    asked before each call, and may put another kernel in this one's place, which then gets the call.
    """
    redispatch = _overload(library.ns, name)._handle.redispatch_boxed
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

    def run(keys: Any, *args: object) -> Any:
        return redispatch(keys & below, *args)

    decorated = decorate(run)

    def kernel(keys: Any, *args: object) -> Any:
        return redispatch(keys, *args) if is_replaced() else decorated(keys, *args)

    hide_from_compiler(kernel)
    library.impl(name, kernel, "BackendSelect", with_keyset=True)


def remove_kernels(library: Any) -> None:
    """Take a library's kernels out of the dispatcher."""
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
    """Whether a tensor has no data, so that a call on it sends nothing."""
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def backward_pass() -> int | None:
    """The identity of the backward pass that this thread works on."""
    number: int = _C._current_graph_task_id()
    return None if number < 0 else number


def at_end_of_backward(callback: Callable[[], Any]) -> None:
    """Have autograd call this once the current pass has computed its gradients."""
    hide_from_compiler(callback)
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_code() -> CodeType:
    """The code of the function from which a thread enters autograd's engine."""
    return torch.autograd.graph._engine_run_backward.__code__
