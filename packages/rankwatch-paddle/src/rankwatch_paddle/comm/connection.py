"""A connected group: Paddle's own for the job and for GPU tensors, and lanes beside it for CPU tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from rankwatch import GroupClosed, Unsupported
from rankwatch.backend import Connection, Declaration, Request, Work
from rankwatch_paddle import private, streams
from rankwatch_paddle.comm import pool
from rankwatch_paddle.comm.lanes import Lane
from rankwatch_paddle.comm.lines import Line
from rankwatch_paddle.comm.nccl import Nccl

COLLECTIVES = (-1, -1)
"""The labels of the collectives' line. A message's are its sender and its receiver."""


class Native(paddle.distributed.collective.Group):  # type: ignore[misc]
    """It notes whether the job has used it, as Paddle's gloo may then be out of step for good."""

    was_used = False

    @property
    def process_group(self) -> Any:
        self.was_used = True
        if (process_group := private.process_group_of(self)) is None:
            raise GroupClosed(f"group {self.name} was closed")
        return process_group


class PaddleConnection(Connection):
    """`pooled` is None for the world, whose native group is Paddle's default one."""

    def __init__(
        self,
        group: Declaration,
        pooled: pool.Pooled | None,
        line: Line,
        make_line: Callable[[tuple[int, int]], Line],
        forget: Callable[[], None],
    ) -> None:
        if pooled:
            self.native = Native(group.rank, pooled.id, list(group.members), pooled.process_group, group.name)
        else:
            self.native = private.default_group()
        process_group = private.process_group_of(self.native)
        self._nccl = Nccl(process_group, group.rank, len(group.members)) if process_group.name() == "NCCL" else None
        self._group = group
        self._pooled = pooled
        self._make_line = make_line
        self._forget = forget
        self._lanes = {COLLECTIVES: Lane(line, is_open=True)}
        self._lock = threading.Lock()
        self._is_aborted = False

    def run(self, request: Request) -> Work:
        if request.device == "cuda":
            return self._on_device().run((request,), batch=False)
        labels = COLLECTIVES
        if request.peer >= 0:
            ends = (self._group.members[self._group.rank], self._group.members[request.peer])
            labels = ends if request.op == "send" else (ends[1], ends[0])
        with self._lock:
            if self._is_aborted:
                raise GroupClosed(f"group {self._group.name} was aborted")
            if labels not in self._lanes:
                self._lanes[labels] = Lane(self._make_line(labels), is_open=False)
            return self._lanes[labels].run(request)

    def run_batch(self, requests: Sequence[Request]) -> Sequence[Work]:
        if requests[0].device == "cuda":
            return [self._on_device().run(requests, batch=True)]
        return super().run_batch(requests)

    def channel(self, request: Request, batched: bool) -> str:
        return "gloo+api" if request.device != "cuda" else "nccl+batch" if batched else "nccl"

    def stream(self, device: str) -> int:
        return streams.current() if device == "cuda" and self._nccl else 0

    def abort(self) -> None:
        """Paddle cannot abort NCCL."""
        with self._lock:
            self._is_aborted = True
        for lane in self._lanes.values():
            lane.abort()

    def close(self) -> None:
        is_stuck = self._is_aborted and self._nccl is not None
        self.abort()
        for _, lane in sorted(self._lanes.items(), reverse=True):  # in one order, so that members' pools agree
            lane.close()
        self._forget()
        if self._pooled:
            private.set_process_group(self.native, None)
            if not self.native.was_used and not is_stuck:
                pool.give_back(self._pooled)

    def _on_device(self) -> Nccl:
        if self._nccl is None:
            raise Unsupported("this job runs Paddle on gloo (see PADDLE_DISTRI_BACKEND), which takes no GPU tensors")
        return self._nccl
