"""Its world, its store and its tensors."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import paddle

from rankwatch import CommError, InvalidArgument, LaunchError, Unsupported
from rankwatch.backend import DTYPES, Backend, Connection, Declaration, Device, Place, Request
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch_paddle import launch, private, streams
from rankwatch_paddle.comm import bare, pool, stores
from rankwatch_paddle.comm.connection import COLLECTIVES, PaddleConnection
from rankwatch_paddle.comm.lines import Address, Line, Switchboard

_NAMES = {getattr(paddle, name): name for name in DTYPES}
_ENDPOINT = "PADDLE_CURRENT_ENDPOINT"
_HOW_TO_LAUNCH = "Start the job with `python -m paddle.distributed.launch`, or with paddle.distributed.spawn."


def transport() -> str:
    """Of the native groups, as `init_parallel_env` chooses."""
    on_gloo = os.environ.get("PADDLE_DISTRI_BACKEND") == "gloo" or not paddle.is_compiled_with_cuda()
    return "gloo" if on_gloo else "nccl"


class PaddleBackend(Backend):
    instrumented = True

    def __init__(self) -> None:
        self._store: Any = None
        self._board: Switchboard | None = None
        self._posted: set[str] = set()
        self._lock = threading.RLock()

    def place(self) -> Place:
        place = launch.place()
        if place is None:
            raise LaunchError(f"PADDLE_TRAINER_ID and PADDLE_TRAINERS_NUM are not both numbers. {_HOW_TO_LAUNCH}")
        for name, value in (("PADDLE_MASTER", launch.master()), (_ENDPOINT, os.environ.get(_ENDPOINT, ""))):
            if place.size > 1 and not value.partition(":")[2].isdecimal():
                raise LaunchError(f"{name} is {repr(value) if value else 'not set'}, not HOST:PORT. {_HOW_TO_LAUNCH}")
        self._rank, self._size = place.rank, place.size
        return place

    def start(self, timeout: float) -> None:
        self._timeout = timeout
        if self._rank == 0 and self._size > 1:
            stores.host_the_jobs()  # now, as the first group to connect may not have rank 0 in it

    def stop(self, failed: bool) -> None:
        board, self._board, self._store = self._board, None, None
        if board:
            board.close()

    # Meeting

    def post(self, key: str, notice: bytes, readers: Sequence[int]) -> None:
        with self._lock, stores.errors():
            self._shared_store().set(f"rankwatch/{key}/{self._rank}", notice)
            self._shared_store().add(f"rankwatch/{key}/{self._rank}?", 1)

    def notices(self, key: str, authors: Sequence[int]) -> Mapping[int, bytes]:
        """The store's `get` blocks on a missing key, and its `add` does not."""
        keys = {author: f"rankwatch/{key}/{author}" for author in authors}
        with self._lock, stores.errors():
            store = self._shared_store()
            self._posted.update(key for key in keys.values() if key not in self._posted and store.add(f"{key}?", 0))
            return {author: store.get(key) for author, key in keys.items() if key in self._posted}

    def _shared_store(self) -> Any:
        if self._store is None:
            address, _, port = launch.master().partition(":")
            self._store = stores.join(address, int(port), self._timeout)
        return self._store

    # Groups

    def connect(self, group: Declaration) -> Connection:
        with self._lock:
            board = self._board = self._board or Switchboard(os.environ.get(_ENDPOINT, "127.0.0.1").partition(":")[0])
        with contextlib.ExitStack() as undo:
            board.expect(group.key)
            undo.callback(board.forget, group.key)
            addresses = self._addresses(group, board.address)

            def make_line(labels: tuple[int, int]) -> Line:
                members = addresses if labels == COLLECTIVES else {rank: addresses[rank] for rank in labels}
                return Line(board, group.key, labels, members, self._rank)

            line = make_line(COLLECTIVES)
            undo.callback(line.close)
            line.open(group.timeout)
            if group.is_world and self._size > 1:
                pooled = None
                if private.default_group() is None:
                    os.environ.setdefault("PADDLE_DISTRI_BACKEND", transport())  # or a CPU build makes no group
                    paddle.distributed.init_parallel_env()
            else:
                pooled = pool.take(transport(), line, group.timeout)
            connection = PaddleConnection(group, pooled, line, make_line, functools.partial(board.forget, group.key))
            undo.pop_all()
        return connection

    def _addresses(self, group: Declaration, own: Address) -> dict[int, Address]:
        """All of them now: rank 0, and the store with it, may be gone by the time of a first message."""
        peers, deadline = [member for member in group.members if member != self._rank], time.monotonic() + group.timeout
        found: Mapping[int, bytes] = {}
        if peers:
            self.post(group.key, "{} {}".format(*own).encode(), peers)
        while peers and len(found := self.notices(group.key, peers)) < len(peers):
            if time.monotonic() > deadline:
                raise CommError(f"cannot connect: a member of group {group.name} arrived, and then fell silent")
            time.sleep(0.002)
        words = {rank: notice.decode().split() for rank, notice in found.items()}
        return {self._rank: own, **{rank: (host, int(port)) for rank, (host, port) in words.items()}}

    def bare_call(self, native: Any, request: Request) -> Callable[[], object] | None:
        return bare.on_gloo(native, request) if transport() == "gloo" else None

    # Tensors

    def take_device(self, device: str, local_rank: int) -> Device | None:
        _place(device)
        if device != "cpu" and not paddle.device.cuda.device_count():
            raise Unsupported("this process has no GPU")
        return None if device == "cpu" else streams.Gpu(local_rank)

    def describe(self, tensor: Any) -> tuple[str, str, tuple[int, ...]]:
        if not isinstance(tensor, paddle.Tensor):
            kind = f"{type(tensor).__module__}.{type(tensor).__name__}"
            raise InvalidArgument(f"the paddle backend takes a paddle.Tensor, not {kind}")
        shape = tuple(tensor.shape)
        if not tensor.is_dense() or tensor.is_dist() or not tensor.is_contiguous():
            how = (
                "is sparse or distributed"
                if tensor.is_dist() or not tensor.is_dense()
                else f"has strides {tensor.strides}"
            )
            raise InvalidArgument(f"a tensor of shape {shape} {how}; it must be dense and contiguous")
        if prod(shape) and not private.has_memory(tensor):
            raise InvalidArgument(f"a tensor of shape {shape} has no memory yet")
        return device_of(tensor), _NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("paddle."), shape

    def overlap(self, one: Any, other: Any) -> bool:
        first, second = (prod(tensor.shape) * tensor.element_size() for tensor in (one, other))
        return bool(first and second and -second < other.data_ptr() - one.data_ptr() < first)

    def allocate(self, count: int, dtype: str, device: str) -> Any:
        try:
            return paddle.zeros([count], _dtype(dtype), device=_place(device))
        except TypeError as error:  # Paddle 3.0 takes no device
            if raised_by_signal_handler(error):
                raise
            return paddle.to_tensor(paddle.zeros([count], _dtype(dtype)), place=_place(device))

    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        return paddle.to_tensor(values, _dtype(dtype), _place(device))

    def to_numpy(self, tensor: Any) -> Any:
        return (tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy()


def device_of(tensor: Any) -> str:
    place = tensor.place
    return "cpu" if place.is_cpu_place() else "cuda" if place.is_gpu_place() else str(place)


def _dtype(name: str) -> str:
    if name not in DTYPES:
        raise Unsupported(f"paddle has no dtype {name!r}")
    return name


def _place(device: str) -> Any:
    if device == "cpu":
        return paddle.CPUPlace()
    if device != "cuda" or transport() != "nccl":
        raise Unsupported(f"this process has no {device} device that Paddle can communicate on")
    return paddle.CUDAPlace(paddle.distributed.ParallelEnv().device_id)
