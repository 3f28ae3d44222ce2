"""Signal handlers that native code has set, which Python's `signal` module does not show."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterable, Iterator

_Action = ctypes.c_void_p * 32
"""Room for a `struct sigaction`, which begins with its handler."""


def is_from(folder: str, number: int) -> bool:
    """Whether a library in that folder handles the signal."""
    found = (ctypes.c_char_p * 4)()  # a `Dl_info`, which begins with the file
    if not ctypes.CDLL(None).dladdr(ctypes.c_void_p(_action(number)[0]), found) or not found[0]:
        return False
    return os.path.realpath(os.fsdecode(found[0])).startswith(os.path.realpath(folder) + os.sep)


@contextlib.contextmanager
def kept(numbers: Iterable[int]) -> Iterator[None]:
    """A context that keeps these signals' handlers. Switching faulthandler off would put back older ones."""
    actions = {int(number): _action(number) for number in numbers}
    yield
    for number, action in actions.items():
        ctypes.CDLL(None).sigaction(number, action, None)


def _action(number: int) -> ctypes.Array[ctypes.c_void_p]:
    action = _Action()
    ctypes.CDLL(None).sigaction(int(number), None, action)
    return action
