"""Each op on Paddle's NCCL. A synchronous call goes on the current stream, an asynchronous one on NCCL's own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rankwatch import CommError
from rankwatch.backend import Request, StartLocks, Work, raised_by_signal_handler
from rankwatch_paddle import private
from rankwatch_paddle.backend.work import nccl_work
from rankwatch_paddle.errors import is_comm_error

Message = tuple[str, Any, int]
"""`send` or `recv`, a tensor and a peer."""

_starting = StartLocks()
"""Paddle counts open batches for the whole process, and takes any thread's message on any group for part of one."""


class NcclCalls:
    """Starts requests on one NCCL process group."""

    def __init__(self, process_group: Any, rank: int, size: int) -> None:
        self._process_group = process_group
        self._rank, self._size = rank, size
        self._is_connected = False

    def run(self, requests: Sequence[Request], batch: bool) -> Work:
        """Start one call, or a batch of messages."""
        first = requests[0]
        try:
            if batch:
                task = self._batch([(one.op, one.tensor, one.peer) for one in requests if one.count], first.sync)
            else:
                task = self._issue(first)
        except (OSError, ValueError) as error:
            if is_comm_error(error) and not raised_by_signal_handler(error):
                raise CommError(f"{first.op} failed: {error}") from error
            raise
        return nccl_work(None if first.sync else task, requests)

    def _issue(self, request: Request) -> Any:
        op, input, output, root, sync = request.op, request.input, request.output, request.root, request.sync
        if request.peer < 0:  # all members, also one that has nothing to send
            self._connect()
        if op in ("gather", "scatter", "all_to_all"):
            # As NCCL itself runs them. Paddle's own methods copy, or need a whole buffer on every rank.
            send, recv = request.splits(self._rank, self._size)
            return self._batch([*_parts("send", input, send), *_parts("recv", output, recv)], sync)
        if not request.count:
            return None
        if request.peer >= 0:
            pair = (id(self._process_group), request.peer)
            return _starting.message(pair, self._call, sync, op, request.tensor, request.peer)
        if op == "broadcast":
            return self._call(sync, "broadcast", input, root)
        if op == "all_gather":
            return self._call(sync, "all_gather_into_tensor", output, input)
        how = getattr(private.core.ReduceOp, request.reduce_op.upper())
        if op == "reduce_scatter":
            return self._call(sync, "reduce_scatter_tensor", output, input, how)
        return self._call(sync, op, input, *[root] * (op == "reduce"), how)

    def _connect(self) -> None:
        if not self._is_connected:
            self._process_group.eager_connect()
            self._is_connected = True

    def _batch(self, messages: Sequence[Message], sync: bool) -> Any:
        if not messages:
            return None
        self._connect()  # which waits for the peers, and so must not hold up other groups
        return _starting.batch(self._start_batch, messages, sync)

    def _start_batch(self, messages: Sequence[Message], sync: bool) -> Any:
        tasks = []
        self._method(private.START_BATCH)
        try:
            for message in messages:
                tasks.append(self._call(sync, *message))
        finally:
            self._method(private.END_BATCH, None if sync else tasks)
        return tasks[-1]  # they share a stream

    def _call(self, sync: bool, name: str, *args: Any) -> Any:
        return self._method(f"{name}_on_calc_stream", *args) if sync else self._method(name, *args, False)

    def _method(self, name: str, *args: Any) -> Any:
        return private.unrecorded(private.core.ProcessGroup, name)(self._process_group, *args)


def _parts(op: str, tensor: Any, counts: Sequence[int]) -> list[Message]:
    places = zip(itertools.accumulate(counts, initial=0), counts, strict=False)
    return [(op, private.part_of(tensor, start, count), peer) for peer, (start, count) in enumerate(places) if count]
