"""The files by which a process that is, or may become, a rank makes itself known."""

from __future__ import annotations

import contextlib
import faulthandler
import hashlib
import os
import signal
import sys
import time

from rankwatch.journal import dumps, spool
from rankwatch.journal.notes import NotesWriter, ProcessInfo

_LAUNCH_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def digest(*parts: object) -> str:
    """Journals compare values from the environment and store none."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def launched_as_rank() -> bool:
    return _number("RANK") is not None and _number("WORLD_SIZE") is not None


def _describe() -> ProcessInfo:
    status = spool.process_status(os.getpid())
    boot, namespace = spool.place()
    spawned = "--multiprocessing-fork" in sys.orig_argv
    return ProcessInfo(
        pid=os.getpid(),
        parent=os.getppid(),
        host=os.uname().nodename,
        boot=boot,
        pid_namespace=namespace,
        start_ticks=status.start_ticks if status else 0,
        started_at=time.monotonic(),
        program=digest(spawned or next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")),
        launch=digest(*map(os.environ.get, _LAUNCH_VARIABLES)),
        rank=_number("RANK") if launched_as_rank() else None,
        size=_number("WORLD_SIZE") if launched_as_rank() else None,
        restarts_left=(_number("TORCHELASTIC_MAX_RESTARTS") or 0) > (_number("TORCHELASTIC_RESTART_COUNT") or 0),
    )


class ProcessFiles:
    def __init__(self, folder: str) -> None:
        self.stem = os.path.join(folder, f"{os.getpid()}-{time.monotonic_ns():x}")
        with open(os.path.join(folder, f"{os.getpid()}{spool.FATE}"), "ab"):
            pass
        self._dump = os.open(self.stem + spool.DUMP, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self.notes = NotesWriter(self.stem + spool.NOTES, _describe())
        # A handler that is there already stays: it is the user's faulthandler, or a runtime that lives on SIGSEGV.
        caught = spool.signal_mask(os.getpid(), "SigCgt")
        self._catches_crashes = not caught & _CRASHES
        if self._catches_crashes:
            faulthandler.enable(self._dump)
        self._answers_signal = dumps.SIGNAL not in caught
        if self._answers_signal:
            faulthandler.register(dumps.SIGNAL, self._dump)

    def answer(self) -> None:
        """Write the stacks if the watcher asks. With the GIL held, this is safe however busy the threads are."""
        with contextlib.suppress(OSError):
            if os.path.exists(self.stem + spool.ASK):
                with open(self.stem + spool.DUMP, "ab") as dump:
                    faulthandler.dump_traceback(dump)
                os.unlink(self.stem + spool.ASK)

    def disown(self, *, keep_signal: bool) -> None:
        """In a forked child, whose crash is not its parent's. A worker still answers through its parent's file."""
        if self._catches_crashes:
            faulthandler.disable()
        if self._answers_signal and not keep_signal:
            faulthandler.unregister(dumps.SIGNAL)
