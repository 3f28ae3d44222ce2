"""The backend of `rankwatch.init("torch")`: its world, its store and its tensors."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

from rankwatch import CommError, InvalidArgument, LaunchError, Unsupported
from rankwatch.backend import DTYPES, Backend, Connection, Declaration, Device, Place, Request
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch_torch import bare, private, rendezvous, streams
from rankwatch_torch.connection import TorchConnection

dist: Any = torch.distributed

_NAMES = {getattr(torch, name): name for name in DTYPES}
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_MOST_MISSES = 16
_NCCL_GRACE = 60.0
"""NCCL's own watchdog ends the process. Ours must have its turn first."""
_HOW_TO_LAUNCH = (
    "Start the job with torchrun, set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or call init_process_group first."
)


def transports() -> dict[str, str]:
    return {"cpu": "gloo", **({"cuda": "nccl"} if dist.is_nccl_available() and torch.cuda.is_available() else {})}


class TorchBackend(Backend):
    instrumented = True
    connects_whole_group = ("cuda",) if private.has_nccl2() else ()

    def __init__(self) -> None:
        self._default: Callable[[], Any] | None = None
        self._store: Any = None
        self._posted: dict[str, set[int]] = {}
        self._lock = threading.Lock()

    def place(self) -> Place:
        if dist.is_initialized():
            self._place = Place(dist.get_rank(), dist.get_world_size(), rendezvous.of_store(private.default_store()))
            return self._place
        where, rank, size = rendezvous.of_arguments({})
        if rank < 0 and size < 0 and not {"RANK", "WORLD_SIZE"} & os.environ.keys():
            raise LaunchError(f"RANK and WORLD_SIZE are not set. {_HOW_TO_LAUNCH}")
        for name in ("RANK", "WORLD_SIZE", *(("MASTER_ADDR", "MASTER_PORT") if size > 1 else ())):
            value = os.environ.get(name)
            if not value or not (name == "MASTER_ADDR" or value.isdecimal()):
                raise LaunchError(f"{name} is {repr(value) if value else 'not set'}. {_HOW_TO_LAUNCH}")
        self._place = Place(rank, size, where)
        return self._place

    def start(self, timeout: float) -> None:
        self._timeout = timedelta(seconds=timeout)
        self.is_alive()
        if not dist.is_initialized() and self._hosts_the_store():
            self._shared_store()  # now, as the first group to connect may not have rank 0 in it

    def is_alive(self) -> bool:
        if self._default is None and dist.is_initialized():
            self._default = weakref.ref(private.c10d.GroupMember.WORLD)
        return self._default is None or (dist.is_initialized() and self._default() is dist.group.WORLD)

    def stop(self, failed: bool) -> None:
        self._store = None

    # Meeting

    def post(self, key: str, notice: bytes, readers: Sequence[int]) -> None:
        with _store_errors():
            self._shared_store().set(f"{key}/{self._place.rank}", notice)

    def notices(self, key: str, authors: Sequence[int]) -> Mapping[int, bytes]:
        """A store's `get` blocks on a missing key. The absent are asked for a few at a time, in turns."""
        with _store_errors():
            store, posted = self._shared_store(), self._posted.setdefault(key, set())
            absent = [author for author in authors if author not in posted]
            if absent and store.check([f"{key}/{author}" for author in absent]):
                posted.update(absent)
            elif len(absent) > 1:
                first = int.from_bytes(os.urandom(4), "little") % len(absent)
                turn = (absent[first:] + absent[:first])[:_MOST_MISSES]
                posted.update(author for author in turn if store.check([f"{key}/{author}"]))
            present = [author for author in authors if author in posted]
            found = store.multi_get([f"{key}/{author}" for author in present]) if present else []
            return dict(zip(present, found, strict=True))

    def _hosts_the_store(self) -> bool:
        return self._place.rank == 0 and self._place.size > 1 and os.environ.get(_AGENT_STORE) != "True"

    def _shared_store(self) -> Any:
        with self._lock, _store_errors():
            if self._store is None:
                self._store = dist.PrefixStore("rankwatch", self._open_store())
            return self._store

    def _open_store(self) -> Any:
        if dist.is_initialized():
            # Without c10d's prefixes, where other ranks may have reached it before there was a default group.
            store, base = private.default_store(), rendezvous.base_of(private.default_store())
            return (base if str(getattr(base, "port", "")) == os.environ.get("MASTER_PORT") else store).clone()
        if self._place.size == 1:
            return dist.HashStore()
        address, port, hosts = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), self._hosts_the_store()
        return dist.TCPStore(address, port, None, hosts, self._timeout, wait_for_workers=False, multi_tenant=True)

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
        with _store_errors():
            # A client of its own: a wait on a shared one would hold up the threads that connect other groups.
            store = dist.PrefixStore(group.key, self._shared_store().clone())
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
        return None if _device(device).type == "cpu" else streams.Gpu(local_rank)

    def describe(self, tensor: Any) -> tuple[str, str, tuple[int, ...]]:
        if type(tensor) not in _PLAIN:
            kind = f"{type(tensor).__module__}.{type(tensor).__name__}"
            if not isinstance(tensor, torch.Tensor):
                raise InvalidArgument(f"the torch backend takes a torch.Tensor, not {kind}")
            if hasattr(tensor, "to_local"):
                raise InvalidArgument(f"a {kind} has no memory of its own; pass its to_local()")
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


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise Unsupported(f"torch has no dtype {name!r}")
    return dtype


def _device(name: str) -> torch.device:
    if name not in transports():
        raise Unsupported(f"this process has no {name} device that torch can communicate on")
    return torch.device(name)


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except CommError:
        raise
    except RuntimeError as error:
        if raised_by_signal_handler(error):
            raise
        hint = "" if os.environ.get(_AGENT_STORE) == "True" else " Rank 0 hosts the store, and must be running."
        raise CommError(f"cannot connect: {error}{hint}") from error
