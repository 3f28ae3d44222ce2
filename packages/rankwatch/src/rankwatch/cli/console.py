"""Standard error, which may be closed or full without harm to the job."""

from __future__ import annotations

import contextlib
import os

from rankwatch.journal import spool
from rankwatch.text import printable


def say(text: str) -> None:
    """Write text to standard error, if that can be done."""
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="backslashreplace"))  # one write, so that the job's output cannot split it


warn = spool.warn


def error(message: str) -> None:
    """Print an error in one line."""
    say(f"rankwatch: error: {printable(message)}\n")
