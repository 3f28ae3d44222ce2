"""The file that faulthandler writes to. It needs a descriptor that stays open, which the job may close."""

from __future__ import annotations

import fcntl
import posix
import resource

from rankwatch.interrupts import ignoring
from rankwatch.journal import files

_HIGH = 1000
"""A job that closes what it does not know gets the lowest numbers next."""


class DumpFile:
    """An open file with a high descriptor, which is opened again if the job closes it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._open()

    def _open(self) -> None:
        with files.opened(self._path, files.CREATE) as descriptor:
            lowest = min(_HIGH, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 16)
            self.descriptor = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(lowest, 3))
            self._identity = _identity(descriptor)

    def reopen_if_closed(self) -> bool:
        """Return whether it has another number now, which faulthandler must be given."""
        before = self.descriptor
        with ignoring(OSError):
            if _identity(before) == self._identity:
                return False
        self._open()
        return self.descriptor != before


def _identity(descriptor: int) -> tuple[int, int]:
    status = posix.fstat(descriptor)
    return status.st_dev, status.st_ino
