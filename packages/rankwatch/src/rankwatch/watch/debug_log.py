"""The watcher's debug log. Its modules log to the standard `logging` at DEBUG, which shows nowhere by default."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from rankwatch.redaction import mask
from rankwatch.text import printable

VARIABLE = "RANKWATCH_DEBUG_LOG"

_FORMAT = "%(asctime)s %(host)s %(process)d %(threadName)s %(name)s: %(message)s"


def enable_if_asked(warn: Callable[[str], None]) -> None:
    """Append the log to the file that RANKWATCH_DEBUG_LOG names, if it is set. Only a watcher's process calls it."""
    if not (path := os.environ.get(VARIABLE)):
        return
    try:
        # Without O_NONBLOCK, a pipe that nobody reads would hold up the job's start.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o600)
    except OSError as error:
        warn(_complaint(path, error))
        return
    handler = _Handler(descriptor, lambda error: warn(_complaint(path, error)))
    handler.setFormatter(logging.Formatter(_FORMAT, defaults={"host": os.uname().nodename}))
    logger = logging.getLogger("rankwatch")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # a plugin's handler would get the records unmasked


def _complaint(path: str, error: OSError) -> str:
    return f"cannot write the debug log {path} ({error.strerror})"


class _Handler(logging.Handler):
    """Appends each record, masked, in one write, so that watchers can share a file. It stops at the first error."""

    def __init__(self, descriptor: int, complain: Callable[[OSError], None]) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._complain = complain
        self._has_failed = False

    def emit(self, record: logging.LogRecord) -> None:
        if self._has_failed:
            return
        text = "\n    ".join(map(printable, mask(self.format(record)).split("\n")))
        try:
            os.write(self._descriptor, f"{text}\n".encode(errors="backslashreplace"))
        except OSError as error:
            self._has_failed = True
            self._complain(error)
