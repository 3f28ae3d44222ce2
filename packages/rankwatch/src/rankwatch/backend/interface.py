"""The classes that a backend implements, and the values that it is given."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankwatch.task import ANY

_SPIN = 0.01
_LONGEST_SLEEP = 0.001


@dataclass(frozen=True)
class Support:
    """What a backend can do with the tensors of one type of device.

    Support("cpu", "mpi", OPS, FLOATS, {"sum": FLOATS})
    """

    device: str
    transport: str
    ops: Collection[str]
    dtypes: Collection[str]
    reductions: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The dtypes of each reduce op."""
    tags: bool = False
    """Whether messages may carry a tag other than 0."""
    composed: Collection[str] = ()
    """The ops and reduce ops that the transport lacks, and that are made of others with the same result."""
    aborts: bool = True
    """False where an aborted call stays on the device's stream."""

    def lack(self, op: str, dtype: str = "", reduce_op: str = "", tagged: bool = False) -> str:
        """The part of a call that is not supported, in words; empty if all is."""
        if op not in self.ops:
            return op
        if dtype and dtype not in self.dtypes:
            return dtype
        if reduce_op and dtype not in self.reductions.get(reduce_op, ()):
            return f"{reduce_op} of {dtype}" if reduce_op in self.reductions else f"the reduce op {reduce_op}"
        return "tags" if tagged and not self.tags else ""


@dataclass(frozen=True)
class Offer:
    """A backend as its plugin offers it. Only `load` may import the framework."""

    name: str
    load: Callable[[], Backend]
    support: Sequence[Support]
    requirement: str = ""
    """What to give `pip install` when `load` raises ImportError."""
    launcher: Sequence[str] = ()
    """The command that starts `{ranks}` ranks on one machine, where torchrun's and Paddle's variables will not do."""


class Place(NamedTuple):
    """Where a process stands in its job. `rendezvous` tells jobs apart, and has the same repr on all their ranks."""

    rank: int
    size: int
    rendezvous: object = None


@dataclass(frozen=True)
class Declaration:
    """A group that all of its members are about to connect."""

    name: str
    members: tuple[int, ...]
    """Global ranks, ascending."""
    rank: int
    """This process's position among them."""
    timeout: float
    key: str
    """Equal on the members, and never used before: a prefix for the keys of a store."""
    is_world: bool = False


@dataclass(slots=True)
class Request:
    """One checked call. Roots and peers count within the group, and counts and splits are in elements."""

    op: str
    device: str = ""
    """Empty for a barrier."""
    dtype: str = ""
    count: int = 0
    """That of the larger tensor; for gather and scatter, one member's part; for all_to_all, the input's."""
    input: Any = None
    output: Any = None
    """The same object as `input` in all_reduce, reduce and broadcast. Either is None on a rank that has none."""
    reduce_op: str = ""
    root: int = ANY
    peer: int = ANY
    tag: int = 0
    send_splits: tuple[int, ...] = ()
    recv_splits: tuple[int, ...] = ()
    """Empty where every member gets the same."""
    sync: bool = True
    timeout: float = 0.0
    """The group's."""

    @property
    def tensor(self) -> Any:
        """The input, or where this rank has none, the output. That is a message's one tensor."""
        return self.output if self.input is None else self.input

    def splits(self, rank: int, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The elements that a member sends to each member, and receives from each, in all_to_all, gather or scatter."""
        if self.op == "all_to_all":
            even = (self.count // size,) * size
            return self.send_splits or even, self.recv_splits or even
        with_root = tuple(self.count * (peer == self.root) for peer in range(size))
        with_all = (self.count * (rank == self.root),) * size
        return (with_root, with_all) if self.op == "gather" else (with_all, with_root)


class Work(ABC):
    """A call on its way. It keeps its tensors alive until it ends.

    One thread at a time polls it or waits for it, but any thread, and `order` may come from another meanwhile. A signal
    handler may raise in a wait: let that through as it is. The core may then wait again, even if the call had ended.
    """

    __slots__ = ()

    on_device = False
    """Whether it runs on a device's stream, so that the host need not wait for it."""
    captured = False
    """Whether it went into a device graph, and so neither runs nor can be polled."""

    @abstractmethod
    def poll(self) -> bool:
        """Say without blocking whether it has finished. Raise CommError if it has failed."""

    def wait(self, timeout: float) -> bool:
        """Block the host until it has finished, or return False. Either way the call is unharmed."""
        start = time.monotonic()
        while not self.poll():
            waited = time.monotonic() - start
            if waited >= timeout:
                return False
            if waited < _SPIN:
                os.sched_yield()
            else:
                time.sleep(min(waited / 1000, _LONGEST_SLEEP))
        return True

    def complete(self, timeout: float) -> bool:
        """Wait with the group's timeout. A backend whose cheapest wait breaks the group raises CommTimeout here."""
        return self.wait(timeout)

    def order(self) -> Work:
        """Make the current stream's later work run after this call on a device. Return what to poll from now on."""
        return self


class Connection(ABC):
    """A connected group.

    Any thread may start a call. The core starts one collective at a time, one message at a time with each peer, and
    nothing beside a batch. Any number of calls may be unfinished, and they are waited for in any order.
    """

    native: Any = None
    """The framework's own group."""
    borrowed = False
    """Whether the user made the native group, which then outlives `close`."""
    lacks: Collection[str] = ()
    """Devices that a borrowed group cannot serve. The core connects a second group for them."""

    @abstractmethod
    def run(self, request: Request) -> Work:
        """Start a call, without waiting for a peer. A synchronous one on a device goes on the current stream."""

    def run_batch(self, requests: Sequence[Request]) -> Sequence[Work]:
        """Start sends and receives so that none waits for another. Return a Work for each, or one for all."""
        return [self.run(request) for request in requests]

    def channel(self, request: Request, batched: bool) -> str:
        """A name for what a call runs on, if the backend's adapter does not see it. The core records it by that."""
        return ""

    def stream(self, device: str) -> int:
        """A number for the device's current stream; 0 where calls run on the host."""
        return 0

    @abstractmethod
    def abort(self) -> None:
        """End every unfinished call without waiting for a peer. Other threads may be inside `Work.wait`."""

    @abstractmethod
    def close(self) -> None:
        """Free the group's threads and descriptors. Its calls have finished, or were aborted."""


class Device(ABC):
    """The accelerator that a process has taken."""

    name = ""

    @abstractmethod
    def free_bytes(self) -> int:
        """The memory that is left on it."""

    @abstractmethod
    def event(self) -> Any:
        """Record an event that keeps the time, on the current stream. It does not block."""

    def seconds(self, earlier: Any, later: Any) -> float:
        """The time between two events, once the stream has passed both. By default they have a CUDA event's methods."""
        later.synchronize()
        return float(earlier.elapsed_time(later)) / 1000


class Backend(ABC):
    """One process's part in one world."""

    instrumented = False
    """Whether an adapter records the calls that this backend makes, so that the core must not."""
    connects_whole_group: tuple[str, ...] = ()
    """The types of device on which a group's first call needs every member, even if it is a single message."""

    @abstractmethod
    def place(self) -> Place:
        """Find this process's rank without waiting for another process. Raise LaunchError if it has none."""

    def start(self, timeout: float) -> None:  # noqa: B027
        """Do what cannot be put off until a group's first use."""

    def is_alive(self) -> bool:
        """Whether the framework's world still stands. Once the job has ended it, `rankwatch.init` starts anew."""
        return True

    def stop(self, failed: bool) -> None:  # noqa: B027
        """Leave the world. `failed` says that the process is ending on an uncaught exception."""

    @abstractmethod
    def post(self, key: str, notice: bytes, readers: Sequence[int]) -> None:
        """Leave a notice for other ranks, in place of this rank's last under that key. Members meet this way."""

    @abstractmethod
    def notices(self, key: str, authors: Sequence[int]) -> Mapping[int, bytes]:
        """The latest notices of those ranks that have arrived. It does not block."""

    def borrow(self) -> Connection | None:
        """The world's group, if the user has connected it already."""
        return None

    @abstractmethod
    def connect(self, group: Declaration) -> Connection:
        """Make the native group. Every member has arrived and calls this now; no other rank does."""

    def bare_call(self, native: Any, request: Request) -> Callable[[], object] | None:
        """The framework's own blocking call on a native group, ready to repeat, so that it can be timed as it is.

        It has no timeout of rankwatch's. Every member gets one or none for the same request, and makes as many calls.
        """
        return None

    def bare_exchange(self, native: Any, send: Request, recv: Request) -> Callable[[], object] | None:
        """As `bare_call`, for a send and a receive at once."""
        return None

    def take_device(self, device: str, local_rank: int) -> Device | None:
        """Make one of this host's accelerators current, before any group connects. Raise Unsupported if it has none.

        None says that the backend keeps no time on such a device.
        """
        return None

    @abstractmethod
    def describe(self, tensor: Any) -> tuple[str, str, tuple[int, ...]]:
        """A tensor's type of device, dtype and shape. Raise InvalidArgument for anything that would need a copy."""

    def overlap(self, one: Any, other: Any) -> bool:
        """Whether two described tensors share memory."""
        return one is other

    @abstractmethod
    def allocate(self, count: int, dtype: str, device: str) -> Any:
        """A flat tensor of zeros. Raise Unsupported if the framework has no such dtype."""

    @abstractmethod
    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        """A new tensor with an array's shape and values."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Any:
        """A tensor's values, in any dtype that holds them, once the current stream's work on it has finished."""
