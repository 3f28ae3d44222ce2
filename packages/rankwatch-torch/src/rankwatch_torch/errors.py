"""Telling torch's errors of communication from a rank's own. It imports no torch."""

from __future__ import annotations

import re

# gloo, and c10d's own checks, raise plain RuntimeErrors. gloo's name its source file; a job's own lost socket does not.
_COMM_MESSAGE = re.compile(
    r"\bgloo/|^Operation timed out!|pair closure|NCCL communicator|monitoredBarrier|mismatch between collectives"
    r"|NCCL (operation (timed out|failed)|Async Error)"
)


def is_comm_error(error: BaseException) -> bool:
    """Whether an exception reports a lost peer or a timeout."""
    if any(kind.__name__ == "DistError" for kind in type(error).__mro__):
        return True
    return type(error) is RuntimeError and _COMM_MESSAGE.search(str(error)) is not None
