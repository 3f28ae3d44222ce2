"""Telling Paddle's errors of communication from a rank's own. It imports no Paddle."""

from __future__ import annotations

import re

# Paddle has no exception of its own. gloo's messages name its source file. NCCL's errors of a system or a peer come
# by number from kernels, and by NCCL's words from process groups.
_COMM_MESSAGE = re.compile(
    r"\bgloo/(transport|rendezvous)/|/distributed/store/tcp_utils\."
    r"|NCCL error(\([26]\)| \S+ '(unhandled system error|remote process exited))"
)


def is_comm_error(error: BaseException) -> bool:
    """Whether an exception reports a lost peer or a timeout."""
    return type(error) in (RuntimeError, OSError, ValueError) and _COMM_MESSAGE.search(str(error)) is not None
