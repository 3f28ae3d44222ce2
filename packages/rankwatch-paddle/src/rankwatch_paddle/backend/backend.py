"""The backend of `rankwatch.init("paddle")`: its world and its tensors."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from math import prod
from typing import Any

import paddle

from rankwatch import InvalidArgument, LaunchError, Unsupported
from rankwatch.backend import (
    DTYPES,
    Connection,
    Declaration,
    Device,
    Place,
    Request,
    StoreBackend,
    ignoring,
    not_a_tensor,
)
from rankwatch.backend.blocking import ControlServer
from rankwatch_paddle import launch, private
from rankwatch_paddle.backend import stores
from rankwatch_paddle.backend.connection import PaddleConnection
from rankwatch_paddle.backend.gloo import bare
from rankwatch_paddle.backend.gpu import Gpu

_NAMES = {getattr(paddle, name): name for name in DTYPES}
_ENDPOINT = "PADDLE_CURRENT_ENDPOINT"
_HOW_TO_LAUNCH = "Start the job with `python -m paddle.distributed.launch`, or with paddle.distributed.spawn."


def transport() -> str:
    """What the native groups run on, as `init_parallel_env` chooses."""
    on_gloo = os.environ.get("PADDLE_DISTRI_BACKEND") == "gloo" or not paddle.is_compiled_with_cuda()
    return "gloo" if on_gloo else "nccl"


class PaddleBackend(StoreBackend):
    """One process's part in a Paddle job."""

    instrumented = True
    store_error = ValueError

    def __init__(self) -> None:
        super().__init__()
        self._server: ControlServer | None = None
        self._lock = threading.RLock()

    def place(self) -> Place:
        place = launch.place()
        if place is None:
            raise LaunchError(f"PADDLE_TRAINER_ID and PADDLE_TRAINERS_NUM are not both numbers. {_HOW_TO_LAUNCH}")
        for name, value in (("PADDLE_MASTER", launch.master()), (_ENDPOINT, os.environ.get(_ENDPOINT, ""))):
            if place.size > 1 and not value.partition(":")[2].isdecimal():
                raise LaunchError(f"{name} is {repr(value) if value else 'not set'}, not HOST:PORT. {_HOW_TO_LAUNCH}")
        self.rank, self._size = place.rank, place.size
        return place

    def start(self, timeout: float) -> None:
        self._timeout = timeout
        if self.rank == 0 and self._size > 1:
            stores.host_job_store()  # now, as the first group to connect may not have rank 0 in it

    def stop(self, failed: bool) -> None:
        super().stop(failed)
        server, self._server = self._server, None
        if server:
            server.close()

    def open_store(self) -> stores.JobStore:
        return stores.JobStore(self._timeout)

    def connect(self, group: Declaration) -> Connection:
        with self._lock:
            self._server = self._server or ControlServer(os.environ.get(_ENDPOINT, "127.0.0.1").partition(":")[0])
        return PaddleConnection(self, self._server, group, transport())

    def bare_call(self, native: Any, request: Request) -> Callable[[], object] | None:
        return bare.call(native, request) if transport() == "gloo" else None

    # Tensors

    def take_device(self, device: str, local_rank: int) -> Device | None:
        _place(device)
        if device != "cpu" and not paddle.device.cuda.device_count():
            raise Unsupported("this process has no GPU")
        return None if device == "cpu" else Gpu(local_rank)

    def describe(self, tensor: Any) -> tuple[str, str, tuple[int, ...]]:
        if not isinstance(tensor, paddle.Tensor):
            raise not_a_tensor(tensor, "paddle", "paddle.Tensor")
        shape = tuple(tensor.shape)
        is_dense = tensor.is_dense() and not tensor.is_dist()
        if not is_dense or not tensor.is_contiguous():
            how = f"has strides {tensor.strides}" if is_dense else "is sparse or distributed"
            raise InvalidArgument(f"a tensor of shape {shape} {how}; it must be dense and contiguous")
        if prod(shape) and not private.has_memory(tensor):
            raise InvalidArgument(f"a tensor of shape {shape} has no memory yet")
        return device_of(tensor), _NAMES.get(tensor.dtype) or str(tensor.dtype).removeprefix("paddle."), shape

    def overlap(self, one: Any, other: Any) -> bool:
        first, second = (prod(tensor.shape) * tensor.element_size() for tensor in (one, other))
        return bool(first and second and -second < other.data_ptr() - one.data_ptr() < first)

    def allocate(self, count: int, dtype: str, device: str) -> Any:
        with ignoring(TypeError):  # Paddle 3.0 takes no device
            return paddle.zeros([count], _dtype(dtype), device=_place(device))
        return paddle.to_tensor(paddle.zeros([count], _dtype(dtype)), place=_place(device))

    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        return paddle.to_tensor(values, _dtype(dtype), _place(device))

    def to_numpy(self, tensor: Any) -> Any:
        return (tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy()


def device_of(tensor: Any) -> str:
    """A tensor's type of device."""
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
