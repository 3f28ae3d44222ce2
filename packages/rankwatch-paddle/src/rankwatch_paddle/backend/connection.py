"""A connected group: Paddle's own for the job and for GPU tensors, and workers beside it for CPU tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle

from rankwatch import GroupClosed, Unsupported
from rankwatch.backend import Backend, Declaration, Request, Work, uninterrupted
from rankwatch.backend.blocking import BlockingConnection, ControlChannel, ControlServer, Pool, Pooled
from rankwatch_paddle import private, streams
from rankwatch_paddle.backend import stores
from rankwatch_paddle.backend.gloo import ops
from rankwatch_paddle.backend.nccl import NcclCalls


def _prepare_group(kind: str, channel: ControlChannel) -> Callable[[int], Any]:
    return partial(private.make_process_group, kind, stores.open_own(channel), channel.position, len(channel.members))


_POOLS = {transport: Pool(partial(_prepare_group, transport)) for transport in ("gloo", "nccl")}


class NativeGroup(paddle.distributed.collective.Group):  # type: ignore[misc]
    """A Paddle group that notes whether the job has used it, as Paddle's gloo may then be out of step for good."""

    was_used = False

    @property
    def process_group(self) -> Any:
        self.was_used = True
        if (process_group := private.process_group_of(self)) is None:
            raise GroupClosed(f"group {self.name} was closed")
        return process_group


class PaddleConnection(BlockingConnection):
    """A group on Paddle. Its gloo blocks, and breaks a group after 30 s. Its NCCL cannot be aborted."""

    def __init__(self, backend: Backend, server: ControlServer, group: Declaration, transport: str) -> None:
        super().__init__(backend, server, group, _POOLS["gloo"], ops.run)
        self._transport = transport
        self._pooled: Pooled | None = None
        try:
            self.native = self._default_group() if group.is_world and len(group.members) > 1 else self._own_group()
        except BaseException:
            super().close()
            raise
        process_group, size = private.process_group_of(self.native), len(group.members)
        self._nccl = NcclCalls(process_group, group.rank, size) if process_group.name() == "NCCL" else None

    def run(self, request: Request) -> Work:
        return self._on_device().run((request,), batch=False) if request.device == "cuda" else super().run(request)

    def run_batch(self, requests: Sequence[Request]) -> Sequence[Work]:
        if requests[0].device == "cuda":
            return [self._on_device().run(requests, batch=True)]
        return super().run_batch(requests)

    def channel(self, request: Request, batched: bool) -> str:
        return "gloo+api" if request.device != "cuda" else "nccl+batch" if batched else "nccl"

    def stream(self, device: str) -> int:
        return streams.current() if device == "cuda" and self._nccl else 0

    def close(self) -> None:
        is_stuck = self.is_aborted and self._nccl is not None
        super().close()
        if self._pooled:
            private.set_process_group(self.native, None)
            if not self.native.was_used and not is_stuck:
                _POOLS[self._transport].give_back(self._pooled)

    def _default_group(self) -> Any:
        if private.default_group() is None:
            os.environ.setdefault("PADDLE_DISTRI_BACKEND", self._transport)  # or a CPU build makes no group
            uninterrupted(paddle.distributed.init_parallel_env)
        return private.default_group()

    def _own_group(self) -> NativeGroup:
        group = self.group
        self._pooled = pooled = _POOLS[self._transport].take(self.control, group.timeout)
        return NativeGroup(group.rank, pooled.id, list(group.members), pooled.native, group.name)

    def _on_device(self) -> NcclCalls:
        if self._nccl is None:
            raise Unsupported("this job runs Paddle on gloo (see PADDLE_DISTRI_BACKEND), which takes no GPU tensors")
        return self._nccl
