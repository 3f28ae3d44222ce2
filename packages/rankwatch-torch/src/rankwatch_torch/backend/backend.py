"""The backend of `rankwatch.init("torch")`: its world, its store and its tensors."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from rankwatch import InvalidArgument, LaunchError, Unsupported
from rankwatch.backend import (
    DTYPES,
    Connection,
    Declaration,
    Device,
    Place,
    Request,
    StoreBackend,
    not_a_tensor,
    type_name,
)
from rankwatch_torch import private, rendezvous
from rankwatch_torch.backend import bare
from rankwatch_torch.backend.connection import TorchConnection
from rankwatch_torch.backend.gpu import Gpu

dist: Any = torch.distributed

_NAMES = {getattr(torch, name): name for name in DTYPES}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NCCL_GRACE = 60.0
"""NCCL's own watchdog ends the process. Ours must have its turn first."""
_HOW_TO_LAUNCH = (
    "Start the job with torchrun, set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or call init_process_group first."
)


def transports() -> dict[str, str]:
    """What this process's groups run on, by type of device."""
    return {"cpu": "gloo", **({"cuda": "nccl"} if dist.is_nccl_available() and torch.cuda.is_available() else {})}


class TorchBackend(StoreBackend):
    """One process's part in a torch job."""

    instrumented = True
    connects_whole_group = ("cuda",) if private.has_nccl2() else ()
    store_error = RuntimeError

    def __init__(self) -> None:
        super().__init__()
        self._default: Callable[[], Any] | None = None
        self._agent_hosts_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if self._agent_hosts_store:
            self.store_hint = ""

    def place(self) -> Place:
        if dist.is_initialized():
            where, rank, size = rendezvous.of_store(private.default_store()), dist.get_rank(), dist.get_world_size()
        else:
            where, rank, size = rendezvous.of_arguments({})
            _check_variables(size)
        self.rank, self._size = rank, size
        return Place(rank, size, where)

    def start(self, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        self.is_alive()
        if not dist.is_initialized() and self._hosts_the_store():
            self.store()  # now, as the first group to connect may not have rank 0 in it

    def is_alive(self) -> bool:
        if self._default is None and dist.is_initialized():
            self._default = weakref.ref(private.c10d.GroupMember.WORLD)
        return self._default is None or (dist.is_initialized() and self._default() is dist.group.WORLD)

    def open_store(self) -> Any:
        if dist.is_initialized():
            # Without c10d's prefixes, where other ranks may have reached it before there was a default group.
            store, base = private.default_store(), rendezvous.base_of(private.default_store())
            store = (base if str(getattr(base, "port", "")) == os.environ.get("MASTER_PORT") else store).clone()
        elif self._size == 1:
            store = dist.HashStore()
        else:
            address, port, hosts = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), self._hosts_the_store()
            store = dist.TCPStore(address, port, None, hosts, self._timeout, wait_for_workers=False, multi_tenant=True)
        return dist.PrefixStore("rankwatch", store)

    def _hosts_the_store(self) -> bool:
        return self.rank == 0 and self._size > 1 and not self._agent_hosts_store

    # Groups

    def borrow(self) -> Connection | None:
        if not dist.is_initialized():
            return None
        theirs = private.backends_of(dist.group.WORLD)
        usable = {device: transport for device, transport in transports().items() if theirs.get(device) == transport}
        connection = TorchConnection(dist.group.WORLD, usable, None)
        connection.borrowed = True
        connection.lacks = frozenset(transports().keys() - usable.keys() | (set() if usable else {""}))
        return connection

    def connect(self, group: Declaration) -> Connection:
        devices = transports()
        timeout = timedelta(seconds=group.timeout + _NCCL_GRACE * (set(devices.values()) != {"gloo"}))
        with self.store_errors():
            # A client of its own: a wait on a shared one would hold up the threads that connect other groups.
            store = dist.PrefixStore(group.key, self.store().clone())
            store.set_timeout(timeout)
            if group.is_world and not dist.is_initialized():
                config = ",".join(map(":".join, devices.items())) if len(devices) > 1 else devices["cpu"]
                options = private.nccl_options() if "cuda" in devices and private.has_nccl2() else None
                place = {"rank": group.rank, "world_size": len(group.members)}
                dist.init_process_group(config, store=store, timeout=timeout, pg_options=options, **place)
                self.is_alive()
                return TorchConnection(dist.group.WORLD, devices, self._destroy_world)
            name = f"rankwatch-{group.key}"
            native = private.make_group(store, name, group.name, group.members, group.rank, devices, timeout)
        return TorchConnection(native, devices, functools.partial(private.destroy_group, native))

    def _destroy_world(self) -> None:
        if self.is_alive():
            dist.destroy_process_group()

    def bare_call(self, native: Any, request: Request) -> Callable[[], object] | None:
        return bare.call(native, request)

    def bare_exchange(self, native: Any, send: Request, recv: Request) -> Callable[[], object] | None:
        return bare.exchange(native, send, recv)

    # Tensors

    def take_device(self, device: str, local_rank: int) -> Device | None:
        return None if _device(device).type == "cpu" else Gpu(local_rank)

    def describe(self, tensor: Any) -> tuple[str, str, tuple[int, ...]]:
        if type(tensor) not in _PLAIN:
            if not isinstance(tensor, torch.Tensor):
                raise not_a_tensor(tensor, "torch", "torch.Tensor")
            if hasattr(tensor, "to_local"):
                raise InvalidArgument(f"a {type_name(tensor)} has no memory of its own; pass its to_local()")
        if tensor.layout is not torch.strided or not tensor.is_contiguous():
            how = f"has strides {tensor.stride()}" if tensor.layout is torch.strided else f"is {tensor.layout}"
            raise InvalidArgument(f"a tensor of shape {tuple(tensor.shape)} {how}; it must be dense and contiguous")
        if tensor.is_conj() or tensor.is_neg():
            raise InvalidArgument(
                "a conjugated or negated view does not hold its values; call resolve_conj or resolve_neg"
            )
        dtype = _NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")
        return "cpu" if tensor.is_cpu else tensor.device.type, dtype, tensor.shape

    def overlap(self, one: Any, other: Any) -> bool:
        return bool(-other.nbytes < other.data_ptr() - one.data_ptr() < one.nbytes and one.nbytes and other.nbytes)

    def allocate(self, count: int, dtype: str, device: str) -> torch.Tensor:
        return torch.zeros(count, dtype=_dtype(dtype), device=_device(device))

    def from_numpy(self, values: Any, dtype: str, device: str) -> torch.Tensor:
        return torch.tensor(values).to(_device(device), _dtype(dtype))

    def to_numpy(self, tensor: Any) -> Any:
        return (tensor.cpu().float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _check_variables(size: int) -> None:
    if not {"RANK", "WORLD_SIZE"} & os.environ.keys():
        raise LaunchError(f"RANK and WORLD_SIZE are not set. {_HOW_TO_LAUNCH}")
    for name in ("RANK", "WORLD_SIZE", *(("MASTER_ADDR", "MASTER_PORT") if size > 1 else ())):
        value = os.environ.get(name)
        if not value or not (name == "MASTER_ADDR" or value.isdecimal()):
            raise LaunchError(f"{name} is {repr(value) if value else 'not set'}. {_HOW_TO_LAUNCH}")


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f"torch has no dtype {name!r}")
    return dtype


def _device(name: str) -> torch.device:
    if name not in transports():
        raise Unsupported(f"this process has no {name} device that torch can communicate on")
    return torch.device(name)
