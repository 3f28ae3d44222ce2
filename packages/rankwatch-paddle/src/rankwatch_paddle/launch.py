"""What Paddle's launchers tell a rank."""

from __future__ import annotations

import os

from rankwatch.backend import Place
from rankwatch.launch import number


def master() -> str:
    """`host:port` of the job's store."""
    return os.environ.get("PADDLE_MASTER") or os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]


def place() -> Place | None:
    """This rank's place in the job, or None where no launcher has given it one."""
    rank, size = number("PADDLE_TRAINER_ID"), number("PADDLE_TRAINERS_NUM")
    # No host: ranks may spell the same one differently.
    return None if rank is None or size is None else Place(rank, size, ("paddle", master().rpartition(":")[2]))
