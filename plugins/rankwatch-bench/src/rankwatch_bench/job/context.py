"""One rank's view of the job: its world, its device, and refusals that all ranks share."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import click
from msgspec import Struct

from rankwatch import CommError, Group, RankwatchError, Unsupported
from rankwatch.backend import Device
from rankwatch.cgroup import available_memory
from rankwatch.text import printable
from rankwatch_bench import units
from rankwatch_bench.errors import BadInput
from rankwatch_bench.job.clocks import Clock, EventClock, HostClock
from rankwatch_bench.job.side_channel import SideChannel


class Refused(Exception):
    """A refusal that rank 0 has explained already. Every rank raises it."""


class Member(Struct, frozen=True):
    """Where a rank runs."""

    host: str
    pid: int
    device: str
    device_name: str


class RankContext:
    """One rank's world, device and clock. All ranks make it at once."""

    def __init__(self, world: Group, side_channel: SideChannel, device: str | None) -> None:
        self.world, self.side_channel, self.rank, self.size = world, side_channel, world.rank, world.size
        self.hosts = side_channel.broadcast(side_channel.gather(socket.gethostname(), str), list[str])
        host = self.hosts[self.rank]
        self._neighbours = self.hosts.count(host)
        with self.shared_refusal():
            self.device, self._gpu = _take(world, device, self.hosts[: self.rank].count(host))
        self.support = world.support[self.device]
        self.clock: Clock = EventClock(self._gpu) if self._gpu else HostClock()
        self.members = side_channel.gather(
            Member(host, os.getpid(), self.device, self._gpu.name if self._gpu else ""), Member
        )
        """On rank 0 alone."""
        with self.shared_refusal():
            if odd := [rank for rank, member in enumerate(self.members) if member.device != self.device]:
                raise BadInput(f"rank 0 has a {self.device} device, and rank {odd[0]} has none; pass --device")

    @property
    def waits_on_host(self) -> bool:
        """Whether a call on the device must be waited for by the host, as there are no events to time it by."""
        return self.device != "cpu" and self._gpu is None

    @contextlib.contextmanager
    def shared_refusal(self) -> Iterator[None]:
        """Run work that may be refused. If one rank's is, all raise Refused, and the cause is printed once."""
        problem = ""
        try:
            yield
        except CommError:
            raise
        except RankwatchError as error:
            problem = str(error)
        if problem := next(filter(None, self.side_channel.gather(problem, str)), ""):
            print_error(problem)  # before the others hear of it: a launcher ends the job with the first of them
        if self.side_channel.broadcast(bool(problem), bool):
            raise Refused

    def connect(self, group: Group) -> None:
        """Connect a group on the device. On NCCL, messages need its communicator to be there."""
        group.connect(None if self.support.lack("all_reduce", "float32", "sum") else self.device)

    def barrier(self, group: Group) -> None:
        """Wait for the group's members, if the backend has a barrier."""
        if "barrier" in self.support.ops:
            group.barrier()

    def free_bytes(self) -> int:
        """The bytes of buffers that this rank can hold."""
        return self._gpu.free_bytes() if self._gpu else self._free_on_host()

    def check_memory(self, what: str, buffers: int, scratch: int) -> None:
        """Raise BadInput unless so many bytes fit. `scratch` is on the host, wherever the buffers are."""
        host = f"{self.hosts[self.rank]} has {{}} free for each of its {self._neighbours} ranks"
        needs = [(scratch + buffers * (self.device == "cpu"), self._free_on_host(), host)]
        if self._gpu:
            needs.append((buffers, self._gpu.free_bytes(), f"{self._gpu.name} has {{}} free"))
        for needed, free, where in needs:
            if needed > free:
                has = where.replace("{}", units.size(free))
                raise BadInput(f"{what} will not fit in memory: rank {self.rank} needs {units.size(needed)}, and {has}")

    def allocate(self, count: int, dtype: str) -> Any:
        """A tensor of zeros on this rank's device."""
        return self.world.backend.allocate(count, dtype, self.device)

    def _free_on_host(self) -> int:
        return available_memory(cache_is_free=True) // self._neighbours


def print_error(message: str) -> None:
    """Print an error on standard error."""
    click.echo(f"rankwatch: error: {printable(message)}", err=True)


def _take(world: Group, wanted: str | None, local_rank: int) -> tuple[str, Device | None]:
    """The wanted device; or else an accelerator, if there is one."""
    if wanted and wanted not in world.support:
        raise BadInput(f"--device {wanted}: this backend has only {', '.join(world.support)}")
    *preferred, last = [wanted] if wanted else sorted(world.support, key="cpu".__eq__)

    def take(device: str) -> tuple[str, Device | None]:
        taken = None if device == "cpu" else world.backend.take_device(device, local_rank)
        world.backend.allocate(1, next(iter(world.support[device].dtypes)), device)
        return device, taken

    for device in preferred:
        with contextlib.suppress(Unsupported):
            return take(device)
    try:
        return take(last)
    except Unsupported as error:
        raise BadInput(f"--device {last}: rank {world.rank}: {error}") from error
