"""What a launcher has told this process."""

from __future__ import annotations

import os

_MPI = (("PMI_RANK", "PMI_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
# The second pair may be a scheduler's word on the node, and so may the last; the first is always a launcher's.
_ANY = (
    ("PADDLE_GLOBAL_RANK", "PADDLE_GLOBAL_SIZE"),
    ("RANK", "WORLD_SIZE"),
    *_MPI,
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
)
RANK_VARIABLES = tuple(rank for rank, _ in _ANY)


def number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def launched_as(*, by_mpi: bool = False) -> tuple[int, int] | None:
    """The rank and world size in the environment."""
    for names in _MPI if by_mpi else _ANY:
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
