"""A group and its ops."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple, Protocol

from rankwatch.backend import Backend, Request, Support
from rankwatch.comm import checks
from rankwatch.comm.handle import Task
from rankwatch.comm.lazy_group import LazyGroup
from rankwatch.errors import InvalidArgument
from rankwatch.task import ANY


class Send(NamedTuple):
    """A message that a batch sends."""

    tensor: Any
    peer: int
    tag: int = 0


class Recv(NamedTuple):
    """A message that a batch receives."""

    tensor: Any
    peer: int
    tag: int = 0


class WorldGroups(Protocol):
    """A world's groups by name."""

    def declare(
        self, parent: LazyGroup, members: tuple[int, ...], name: str | None, timeout: float | None, abort: bool | None
    ) -> Group:
        """The group of that name and those members, made now unless it is open already."""

    def close(self, group: LazyGroup, *, failed: bool = False) -> None:
        """Close a group and free its name."""


class Group:
    """Ranks that communicate. `rank`, and every root and peer, count from 0 within the group.

    Tensors are the backend's own and must be contiguous. Each op returns None, or a Task with `async_op=True`.

    pair = world.subgroup([0, 1], name="tp")
    pair.all_reduce(x, op="sum")
    """

    __slots__ = ("__weakref__", "_describe", "_lazy", "_size", "_supported", "_world")

    def __init__(self, lazy: LazyGroup, world: WorldGroups) -> None:
        self._world = world
        self._lazy = lazy
        self._size = len(lazy.members)
        self._describe = lazy.loaded.backend.describe
        self._supported = lazy.loaded.supported

    def __repr__(self) -> str:
        state = self._lazy.ended or ("connected" if self.connected else "not connected")
        return f"<{self._lazy} on {self._lazy.loaded.offer.name}, {state}>"

    @property
    def name(self) -> str:
        """The name that it was declared with, or one made of its members."""
        return self._lazy.name

    @property
    def members(self) -> tuple[int, ...]:
        """The members' global ranks, ascending."""
        return self._lazy.members

    @property
    def rank(self) -> int:
        """This process's position among the members; -1 if it is not one."""
        return self._lazy.rank

    @property
    def size(self) -> int:
        """The number of members."""
        return self._size

    @property
    def is_member(self) -> bool:
        """Whether this process is one of the members."""
        return self._lazy.rank >= 0

    @property
    def connected(self) -> bool:
        """Whether it has connected, and has been neither closed nor aborted since."""
        return self._lazy.connection is not None and not self._lazy.ended

    @property
    def native(self) -> Any:
        """The framework's own group, as for DDP. Reading it connects the group."""
        return self._lazy.connect().native

    @property
    def backend(self) -> Backend:
        """The backend, whose `allocate` makes a tensor without naming a framework."""
        return self._lazy.loaded.backend

    @property
    def support(self) -> dict[str, Support]:
        """What the backend can do, by type of device."""
        return {support.device: support for support in self._lazy.loaded.offer.support}

    @property
    def timeout(self) -> float:
        """The seconds after which a wait raises CommTimeout."""
        return self._lazy.timeout

    @timeout.setter
    def timeout(self, timeout: float) -> None:
        self._lazy.timeout = checks.seconds(timeout)

    @property
    def abort_on_timeout(self) -> bool:
        """Whether a wait that runs out aborts the group."""
        return self._lazy.abort_on_timeout

    @abort_on_timeout.setter
    def abort_on_timeout(self, abort: bool) -> None:
        self._lazy.abort_on_timeout = abort

    # Life cycle

    def subgroup(
        self,
        ranks: Iterable[int],
        name: str | None = None,
        *,
        timeout: float | None = None,
        abort_on_timeout: bool | None = None,
    ) -> Group:
        """Declare a group of some of this one's ranks. It connects nothing, and only members need to call it."""
        lazy = self._lazy
        members = tuple(map(lazy.members.__getitem__, checks.members(ranks, self._size, lazy)))
        return self._world.declare(lazy, members, name, timeout, abort_on_timeout)

    def connect(self, device: str | None = None) -> None:
        """Connect now and not at the first use. NCCL makes its communicator only if `device` is "cuda"."""
        if device is not None:
            self._lazy.loaded.check_support(device, "all_reduce", "float32", "sum", False)
            self.all_reduce(self.backend.allocate(1, "float32", device))
        self._lazy.connect()

    def abort(self) -> None:
        """End this rank's unfinished calls with CommAborted, from any thread. The group cannot be used again."""
        self._lazy.abort()

    def close(self) -> None:
        """Finish the unfinished calls, and free the group's threads and descriptors. The world closes every group."""
        self._world.close(self._lazy)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._world.close(self._lazy, failed=kind is not None)

    # Ops

    def all_reduce(self, tensor: Any, op: str = "sum", *, async_op: bool = False) -> Task | None:
        """Combine the members' tensors, in place on all."""
        return self._in_place("all_reduce", tensor, self._reduce_op(op), ANY, async_op)

    def reduce(self, tensor: Any, root: int = 0, op: str = "sum", *, async_op: bool = False) -> Task | None:
        """Combine the members' tensors, in place on the root. The others' stay as they are."""
        return self._in_place("reduce", tensor, self._reduce_op(op), self._root(root), async_op)

    def broadcast(self, tensor: Any, root: int = 0, *, async_op: bool = False) -> Task | None:
        """Overwrite every member's tensor with the root's."""
        return self._in_place("broadcast", tensor, "", self._root(root), async_op)

    def all_gather(self, output: Any, input: Any, *, async_op: bool = False) -> Task | None:
        """Fill `output` with every member's `input`, in the order of their ranks."""
        device, dtype, count = self._parts("all_gather", "output", output, input)
        return self._run(Request("all_gather", device, dtype, count * self._size, input, output), async_op)

    def reduce_scatter(self, output: Any, input: Any, op: str = "sum", *, async_op: bool = False) -> Task | None:
        """Combine the members' inputs, and give each member its part of the result."""
        device, dtype, count = self._parts("reduce_scatter", "input", input, output)
        request = Request("reduce_scatter", device, dtype, count * self._size, input, output, self._reduce_op(op))
        return self._run(request, async_op)

    def gather(self, output: Any, input: Any, root: int = 0, *, async_op: bool = False) -> Task | None:
        """As `all_gather`, on the root alone. The others' `output` is not used, and may be None."""
        root = self._root(root)
        output = output if root == self._lazy.rank else None
        device, dtype, count = self._parts("gather", "output", output, input, root == self._lazy.rank)
        return self._run(Request("gather", device, dtype, count, input, output, "", root), async_op)

    def scatter(self, output: Any, input: Any, root: int = 0, *, async_op: bool = False) -> Task | None:
        """Give each member its part of the root's `input`. The others' is not used, and may be None."""
        root = self._root(root)
        input = input if root == self._lazy.rank else None
        device, dtype, count = self._parts("scatter", "input", input, output, root == self._lazy.rank)
        return self._run(Request("scatter", device, dtype, count, input, output, "", root), async_op)

    def all_to_all(
        self,
        output: Any,
        input: Any,
        output_splits: Iterable[int] | None = None,
        input_splits: Iterable[int] | None = None,
        *,
        async_op: bool = False,
    ) -> Task | None:
        """Send each member its part of `input`. Splits count rows of the first dimension; without, parts are equal."""
        size, rank = self._size, self._lazy.rank
        outer, inner = self._describe(output), self._describe(input)
        if size > 1 and self._lazy.loaded.backend.overlap(output, input):
            raise InvalidArgument("all_to_all: the output shares the input's memory; it cannot run in place")
        request = Request("all_to_all", inner[0], inner[1], prod(inner[2]), input, output)
        if output_splits is input_splits is None and outer == inner and inner[2] and not inner[2][0] % size:
            return self._run(request, async_op)
        checks.alike("all_to_all", outer, inner)
        send = request.send_splits = checks.splits("input", input_splits, inner[2], size)
        recv = request.recv_splits = checks.splits("output", output_splits, outer[2], size)
        if outer[2][1:] != inner[2][1:] or (rank >= 0 and send[rank] != recv[rank]):
            raise InvalidArgument(
                f"all_to_all: this rank's own part does not fit: {send[rank]} elements of an input of shape"
                f" {tuple(inner[2])}, and {recv[rank]} of an output of shape {tuple(outer[2])}"
            )
        return self._run(request, async_op)

    def send(self, tensor: Any, peer: int, tag: int = 0, *, async_op: bool = False) -> Task | None:
        """Send `tensor` to a peer. Messages with one tag arrive in order. It may wait for the peer's `recv`."""
        return self._run(self._message("send", tensor, peer, tag), async_op)

    def recv(self, tensor: Any, peer: int, tag: int = 0, *, async_op: bool = False) -> Task | None:
        """Fill `tensor` with the peer's next message, which has the same size and dtype."""
        return self._run(self._message("recv", tensor, peer, tag), async_op)

    def batch(self, messages: Iterable[Send | Recv], *, async_op: bool = False) -> Task | None:
        """Start several messages together, so that their order cannot deadlock.

        group.batch([Send(x, peer=after), Recv(y, peer=before)])
        """
        if not isinstance(messages, Iterable):
            raise InvalidArgument(f"a batch is a list of rankwatch.Send and rankwatch.Recv, not {messages!r:.100}")
        requests = []
        for message in messages:
            if not isinstance(message, (Send, Recv)):
                raise InvalidArgument(f"a batch holds rankwatch.Send and rankwatch.Recv, not {type(message).__name__}")
            request = self._message("send" if isinstance(message, Send) else "recv", *message)
            self._lazy.loaded.check_support(request.device, "batch", request.dtype, "", request.tag > 0)
            request.sync, request.timeout = not async_op, self._lazy.timeout
            requests.append(request)
        if len(devices := {request.device for request in requests}) > 1:
            raise InvalidArgument(f"a batch's tensors are on {' and '.join(sorted(devices))}; it takes one device")
        if not requests:
            self._lazy.check()
            return Task(self._lazy, (), []) if async_op else None
        return self._lazy.run(requests, batch=True)

    def barrier(self, *, async_op: bool = False) -> Task | None:
        """Block the host until every member has called it."""
        return self._run(Request("barrier"), async_op)

    def _in_place(self, op: str, tensor: Any, reduce_op: str, root: int, async_op: bool) -> Task | None:
        device, dtype, shape = self._describe(tensor)
        return self._run(Request(op, device, dtype, prod(shape), tensor, tensor, reduce_op, root), async_op)

    def _message(self, op: str, tensor: Any, peer: int, tag: int) -> Request:
        peer = checks.rank("peer", peer, self._size, self._lazy)
        if peer == self._lazy.rank:
            raise InvalidArgument(f"{op}: peer {peer} is this rank itself, in {self._lazy}")
        device, dtype, shape = self._describe(tensor)
        input, output = (tensor, None) if op == "send" else (None, tensor)
        return Request(op, device, dtype, prod(shape), input, output, "", ANY, peer, 0 if tag == 0 else checks.tag(tag))

    def _parts(self, op: str, name: str, whole: Any, part: Any, has_whole: bool = True) -> tuple[str, str, int]:
        described = device, dtype, shape = self._describe(part)
        if has_whole:
            if whole is None:
                raise InvalidArgument(f"{op}: this rank needs an {name}, and it is None")
            larger = self._describe(whole)
            if larger[0] != device or larger[1] != dtype:
                checks.alike(op, *((larger, described) if name == "output" else (described, larger)))
            checks.stacked(op, name, larger[2], shape, self._size)
        return device, dtype, prod(shape)

    def _root(self, root: int) -> int:
        return checks.rank("root", root, self._size, self._lazy)

    def _reduce_op(self, op: str) -> str:
        if not op or not isinstance(op, str):
            raise InvalidArgument(f'the reduce op is {op!r}; pass its name, such as "sum"')
        return op

    def _run(self, request: Request, async_op: bool) -> Task | None:
        lazy = self._lazy
        kind = (request.device, request.op, request.dtype, request.reduce_op, request.tag > 0)
        if kind not in self._supported:
            lazy.loaded.check_support(*kind)
        request.sync, request.timeout = not async_op, lazy.timeout
        return lazy.run((request,))
