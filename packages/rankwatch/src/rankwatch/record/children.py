"""In a launcher: which ranks it told to end, and how each did. Only a parent can know either."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from rankwatch.journal import spool
from rankwatch.record.patches import Patches

_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGHUP, signal.SIGQUIT)


def install(folder: str, patches: Patches) -> None:
    # Bound now: subprocess polls its children from __del__, when module globals may be gone.
    suppress, clock = contextlib.suppress, time.monotonic

    def note(pid: int, event: str, value: int) -> None:
        with suppress(OSError, TypeError, AttributeError):  # no file: the child is no rank
            file = os.open(f"{folder}/{pid}{spool.FATE}", os.O_WRONLY | os.O_APPEND)
            try:
                os.write(file, f"{event} {value} {clock()}\n".encode())
            finally:
                os.close(file)

    def sender(original: Callable[[int, int], None]) -> Callable[[int, int], None]:
        def send(pid: int, number: int, /) -> None:
            if number in _ENDING and pid != os.getpid():
                note(pid, "signal", int(number))
            original(pid, number)

        return send

    def collector(original: Callable[[int, int], tuple[int, int]]) -> Any:
        def waitpid(pid: int, options: int, /) -> tuple[int, int]:
            child, status = original(pid, options)
            if child:
                note(child, "status", status)
            return child, status

        return waitpid

    patches.wrap(os, "kill", sender)
    patches.wrap(os, "killpg", sender)
    patches.wrap(os, "waitpid", collector)
