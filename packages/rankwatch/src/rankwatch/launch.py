"""What a launcher has told this process."""

from __future__ import annotations

import os

from rankwatch import frameworks

RANK_VARIABLES = tuple(rank for rank, _ in frameworks.RANK_VARIABLES)


def number(variable: str) -> int | None:
    """The whole number in an environment variable, or None."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def launched_as(*, by_mpi: bool = False) -> tuple[int, int] | None:
    """The rank and world size in the environment."""
    for names in frameworks.MPI_RANK_VARIABLES if by_mpi else frameworks.RANK_VARIABLES:
        rank, size = map(number, names)
        if rank is not None and size is not None:
            return rank, size
    return None


def launcher() -> int:
    """The pid of the process that started this host's ranks. A wrapper script in between is passed over."""
    mine = {f"{rank}={os.environ[rank]}".encode() for rank in RANK_VARIABLES if rank in os.environ}
    pid = os.getppid()
    try:
        while mine and mine <= set(_read(pid, "environ").split(b"\0")):
            pid = int(_read(pid, "stat").rpartition(b")")[2].split()[1])
    except OSError:
        pass  # another user's process, such as a scheduler's
    return pid


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
