"""Keeps a framework's objects from being freed where their destructors must not run.

An event, a Work or a communicator calls the driver as it is freed. That aborts a forked child, and at the interpreter's
exit it can block or print errors.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def never_free(value: object) -> None:
    """Keep a value, and all that it holds, until the process ends. A module's globals would be cleared before that."""
    _add_reference(value)


class ProcessBound:
    """A base for holders of device objects. It frees them only in the process that made it, while that runs."""

    _pid: int

    def __new__(cls, *_args: object, **_kwargs: object) -> Any:
        made = super().__new__(cls)
        object.__setattr__(made, "_pid", os.getpid())  # a subclass may be a frozen dataclass
        return made

    # The defaults outlive this module's globals.
    def __del__(
        self,
        pid: Callable[[], int] = os.getpid,
        is_exiting: Callable[[], bool] = sys.is_finalizing,
        keep: Callable[[object], None] = _add_reference,
    ) -> None:
        if self._pid != pid() or is_exiting():
            keep({**self.__dict__})
