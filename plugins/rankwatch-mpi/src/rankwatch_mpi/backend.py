"""MPI's world, and numpy's arrays."""

from __future__ import annotations

import functools
import importlib
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mpi4py.run
import numpy

from rankwatch import CommTimeout, InvalidArgument, LaunchError, Unsupported
from rankwatch.backend import DTYPES, Backend, Connection, Declaration, Place, Request, not_a_tensor
from rankwatch.launch import launched_as, launcher
from rankwatch_mpi import calls
from rankwatch_mpi.connection import MpiConnection, MpiWork
from rankwatch_mpi.notices import Notices

_NAMES = {numpy.dtype(name): name for name in DTYPES if name != "bfloat16"}
_MOST_TAGS = 32767

_unfinished_duplicates: list[tuple[Any, Any]] = []
"""The duplication that an `init` gave up on. A late rank pairs with that one, and not with a new one."""


class MpiBackend(Backend):
    """One process's part in an MPI job."""

    def place(self) -> Place:
        """Read the launcher's variables, where it sets them: MPI_Init waits for every rank, and is to be watched."""
        found = launched_as(by_mpi=True)
        if found is None:
            world = _mpi().COMM_WORLD
            found = (world.rank, world.size)
        self._place = Place(*found, rendezvous=("mpi", launcher()))
        return self._place

    def start(self, timeout: float) -> None:
        self._mpi = mpi = _mpi()
        world, (rank, size, _) = mpi.COMM_WORLD, self._place
        if (world.rank, world.size) != (rank, size):
            raise LaunchError(
                f"the launcher made this rank {rank} of {size}, and MPI makes it rank {world.rank} of {world.size}."
                f" Use the mpiexec of the library that mpi4py loads: {mpi.get_vendor()[0]}."
            )
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise LaunchError(
                "MPI was initialized without MPI_THREAD_MULTIPLE, which is mpi4py's default and is needed"
            )
        # A communicator of its own, so that no receive of the job's can take a notice.
        self._private, request = _unfinished_duplicates.pop() if _unfinished_duplicates else world.Idup()
        if not MpiWork(mpi, request, threading.Event()).wait(timeout):
            _unfinished_duplicates.append((self._private, request))
            raise CommTimeout(
                f"rank {rank}: not every rank has called rankwatch.init in {timeout:g} s; on MPI all must"
            )
        self._notices = Notices(self._private)

    def is_alive(self) -> bool:
        return not self._mpi.Is_finalized()

    def stop(self, failed: bool) -> None:
        if failed and self._place.size > 1:
            mpi4py.run.set_abort_status(1)  # MPI_Finalize would wait for ranks that wait for this one
        elif self.is_alive():
            self._notices.close()

    def post(self, key: str, notice: bytes, readers: Sequence[int]) -> None:
        self._notices.post(key, notice, readers)

    def notices(self, key: str, authors: Sequence[int]) -> Mapping[int, bytes]:
        return self._notices.latest(key, authors)

    def connect(self, group: Declaration) -> Connection:
        everyone = self._private.Get_group()
        members = everyone.Incl(group.members)
        try:
            # The tag keeps apart the groups that threads create at one time.
            native = self._private.Create_group(members, 1 + zlib.crc32(group.key.encode()) % _MOST_TAGS)
        finally:
            members.Free()
            everyone.Free()
        return MpiConnection(self._mpi, native)

    def bare_call(self, native: Any, request: Request) -> Callable[[], object] | None:
        name, arguments = calls.translate(self._mpi, native, request, even=not request.send_splits)
        return functools.partial(getattr(native, name), *arguments)

    def bare_exchange(self, native: Any, send: Request, recv: Request) -> Callable[[], object] | None:
        sent, received = (calls.translate(self._mpi, native, request)[1] for request in (send, recv))
        return functools.partial(native.Sendrecv, *sent, *received)

    def describe(self, tensor: Any) -> tuple[str, str, tuple[int, ...]]:
        if not isinstance(tensor, numpy.ndarray):
            raise not_a_tensor(tensor, "mpi", "numpy.ndarray")
        if not tensor.flags.c_contiguous:
            raise InvalidArgument(
                f"an array of shape {tensor.shape} has strides {tensor.strides}; it must be contiguous"
            )
        return "cpu", _NAMES.get(tensor.dtype) or str(tensor.dtype), tensor.shape

    def allocate(self, count: int, dtype: str, device: str) -> Any:
        return numpy.zeros(count, _dtype(dtype, device))

    def from_numpy(self, values: Any, dtype: str, device: str) -> Any:
        return numpy.array(values, _dtype(dtype, device), order="C")

    def to_numpy(self, tensor: Any) -> Any:
        return tensor


def _mpi() -> Any:
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        if not isinstance(error, ImportError) and not str(error).startswith("cannot load MPI library"):
            raise  # as from a signal handler, while MPI_Init waits for the other ranks
        raise LaunchError(f"mpi4py finds no MPI library. Load the cluster's, or: pip install mpich\n{error}") from error


def _dtype(name: str, device: str) -> str:
    if name not in _NAMES.values() or device != "cpu":
        raise Unsupported(f"numpy has no {name} arrays on {device}")
    return name
