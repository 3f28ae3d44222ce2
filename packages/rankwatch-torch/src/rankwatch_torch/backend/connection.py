"""Running the API's requests on a c10d group."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankwatch import CommError, GroupClosed, InvalidArgument
from rankwatch.backend import COMPLEX, Connection, Request, Work, ignoring, raised_by_signal_handler
from rankwatch_torch import private, streams
from rankwatch_torch.backend.work import (
    NEVER,
    GlooBlockingWork,
    GlooWork,
    NcclBarrierWork,
    duration,
    nccl_errors,
    nccl_work,
)
from rankwatch_torch.errors import is_comm_error

_OPTIONS = {
    "all_reduce": "AllreduceOptions",
    "reduce": "ReduceOptions",
    "broadcast": "BroadcastOptions",
    "all_gather": "AllgatherOptions",
    "gather": "GatherOptions",
    "scatter": "ScatterOptions",
    "reduce_scatter": "ReduceScatterOptions",
    "all_to_all": "AllToAllOptions",
    "barrier": "BarrierOptions",
}
_UNUSED_TAG = 1 << 30
GLOO_MAY_ONLY_SUM = torch.__version__ < "2.11"
"""On 2.8 gloo's reduce_scatter sums, whatever the reduce op. On 2.11 it does not."""


class TorchConnection(Connection):
    """A c10d group. `transports` says what it runs on for each type of device, and `destroy` ends one that is ours."""

    def __init__(self, group: Any, transports: Mapping[str, str], destroy: Callable[[], None] | None) -> None:
        # c10d holds the group. One that the user destroys must go, and free its port; unless a call is stuck on it,
        # as its destructor would wait for that. So each Work holds it.
        self._group = weakref.ref(group)
        self._destroy = destroy
        self._rank, self._size = group.rank(), group.size()
        self._has_gloo = "gloo" in transports.values()
        self._on_nccl = {device: streams.is_nccl(transport) for device, transport in transports.items()}
        self._on_nccl[""] = not self._has_gloo
        self._device: torch.device | None = None
        self._threads: set[threading.Thread] = set()
        self._chooses_gpu = destroy is not None and "cuda" in transports and private.has_nccl2()
        if self._chooses_gpu:  # for now, as `native` may be used before the first call names a GPU
            private.bind_group(group, _likely_gpu())

    @property
    def native(self) -> Any:
        group = self._group()
        if group not in private.live_groups():
            raise GroupClosed("destroy_process_group has ended this group. Call rankwatch.init again.")
        return group

    def run(self, request: Request) -> Work:
        group = self.native
        try:
            if self._on_nccl[request.device]:
                return self._run_on_device(group, request)
            if request.peer >= 0:
                return GlooBlockingWork(_message(group, request), group, self._threads, request)
            if request.op != "reduce_scatter":
                return GlooWork(self._issue(group, request, False, NEVER), group)
            timeout = duration(request.timeout) if request.sync else NEVER
            return GlooBlockingWork(self._issue(group, request, False, timeout), group, self._threads, request)
        except RuntimeError as error:
            if is_comm_error(error) and not raised_by_signal_handler(error):
                raise CommError(f"{request.op} failed: {error}") from error
            raise

    def run_batch(self, requests: Sequence[Request]) -> Sequence[Work]:
        if not self._on_nccl[requests[0].device]:
            return super().run_batch(requests)
        group, device = self.native, self._one_device(requests)
        with nccl_errors():
            getattr(group, private.START_BATCH)(device)
            try:
                for request in requests:
                    self._issue(group, request, True, NEVER)
            finally:
                work = getattr(group, private.END_BATCH)(device)
        return [nccl_work(work, device, requests[0].sync)]

    def stream(self, device: str) -> int:
        return streams.current(self._device) if self._device and self._on_nccl.get(device) else 0

    def abort(self) -> None:
        if (group := self._group()) is not None:
            group.abort()  # which gloo ignores
            if self._has_gloo:
                self._break_gloo(private.backend_on_cpu(group))
        for thread in self._threads.copy():
            thread.join(1.0)

    def close(self) -> None:
        destroy, self._destroy = self._destroy, None
        if destroy:
            destroy()

    def _break_gloo(self, gloo: Any) -> None:
        """A receive that times out makes gloo close every connection of its interface, and fail the calls on them."""
        for interface in range(os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1):
            for peer in set(range(self._size)) - {self._rank}:  # a lost peer's receive fails too soon
                with ignoring(RuntimeError):
                    gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG + interface).wait(duration(0))

    def _one_device(self, requests: Sequence[Request]) -> torch.device:
        if (first := requests[0].tensor) is None:
            device: torch.device = self.native.bound_device_id or self._device or streams.default_device()
        else:
            device = first.device
        self._device = device
        for request in requests:
            for tensor in (request.input, request.output):
                if tensor is not None and tensor.device != device:
                    raise InvalidArgument(f"{request.op}: its tensors are on {device} and {tensor.device}")
        if self._chooses_gpu:
            private.bind_group(self.native, device)
            self._chooses_gpu = False
        return device

    def _run_on_device(self, group: Any, request: Request) -> Work:
        device = self._one_device((request,))
        if request.op == "barrier":
            options = private.c10d.BarrierOptions()
            options.device, options.device_ids = device, [device.index or 0]
            return NcclBarrierWork(group.barrier(options), device)
        return nccl_work(self._issue(group, request, True, NEVER), device, request.sync)

    def _issue(self, group: Any, request: Request, on_nccl: bool, timeout: timedelta) -> Any:
        op, input, output = request.op, request.input, request.output
        if request.peer >= 0:
            return _message(group, request)
        options = _options(op, request.reduce_op, request.root, on_nccl and request.sync, timeout)
        if op == "all_reduce":
            return group.allreduce([_real(input, request)], options)
        if op == "broadcast":
            return group.broadcast([_real(input, request)], options)
        if op == "barrier":
            return group.barrier(options)
        if op == "reduce":
            scratch = not on_nccl and request.root != self._rank  # gloo leaves partial sums in what it is given
            return group.reduce([_real(input.detach().clone() if scratch else input, request)], options)
        if op == "gather":
            return group.gather(self._parts(output, request), [_flat(input, request)], options)
        if op == "scatter":
            return group.scatter([_flat(output, request)], self._parts(input, request), options)
        output, input = _flat(output, request), _flat(input, request)
        if op == "all_to_all":
            return private.all_to_all(group, output, input, request.recv_splits, request.send_splits, options)
        if op == "reduce_scatter" and GLOO_MAY_ONLY_SUM and not on_nccl and request.reduce_op != "sum":
            whole, options = input.clone(), _options("all_reduce", request.reduce_op, -1, False, timeout)
            return _CopyAfter(group.allreduce([whole], options), output, whole.tensor_split(self._size)[self._rank])
        return (private.all_gather if op == "all_gather" else private.reduce_scatter)(group, output, input, options)

    def _parts(self, whole: torch.Tensor | None, request: Request) -> list[Sequence[torch.Tensor]]:
        return [] if whole is None else [_flat(whole, request).split_with_sizes([request.count] * self._size)]


class _CopyAfter:
    """A call on gloo, and a copy of a part of its result at the end of the wait."""

    def __init__(self, work: Any, output: torch.Tensor, part: torch.Tensor) -> None:
        self._work, self._output, self._part = work, output, part

    def wait(self, timeout: timedelta) -> None:
        self._work.wait(timeout)
        self._output.copy_(self._part)


def _likely_gpu() -> torch.device:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return streams.default_device()
    return torch.device("cuda", dist.get_node_local_rank(fallback_rank=0) % torch.cuda.device_count())


def _message(group: Any, request: Request) -> Any:
    if request.op == "send":
        return group.send([_real(request.input, request)], request.peer, request.tag)
    return group.recv([_real(request.output, request)], request.peer, request.tag)


def _real(tensor: torch.Tensor, request: Request) -> torch.Tensor:
    return torch.view_as_real(tensor) if request.dtype in COMPLEX else tensor


def _flat(tensor: torch.Tensor, request: Request) -> torch.Tensor:
    """A view with one row for each element."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.ndim != 1:
        tensor = tensor.view(-1)
    return torch.view_as_real(tensor) if request.dtype in COMPLEX else tensor


@functools.lru_cache(maxsize=4096)
def _options(op: str, reduce_op: str, root: int, on_stream: bool, timeout: timedelta) -> Any:
    options = getattr(private.c10d, _OPTIONS[op])()
    options.asyncOp, options.timeout = not on_stream, timeout
    if op == "barrier":
        options.device = torch.device("cpu")  # or a group that has NCCL too would choose that
    if reduce_op:
        options.reduceOp = getattr(dist.ReduceOp, reduce_op.upper())
    if root >= 0:
        options.rootRank = root
    return options
