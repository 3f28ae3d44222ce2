"""Reading what faulthandler and `compiled/terminate.h` wrote."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from rankwatch import frameworks
from rankwatch.stack import Frame, Raised, Stack, without_ours

SIGNAL = signal.SIGURG
"""Asks a process for its stacks. Ignored by default, so it cannot kill one that has dropped its handler."""

_FATAL = "Fatal Python error: "
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}
_THREAD = re.compile(r"^(Current thread|Thread) 0x.*\n((?:  .*\n)*)", re.MULTILINE)
_UNCAUGHT = re.compile(r"^Uncaught C\+\+ exception: (.*)$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


@dataclass(frozen=True)
class Crash:
    """A process's death by a fatal signal, with the stack at which it came."""

    signal: str
    stack: Stack
    native_thread: bool
    raised: Raised | None = None
    """The C++ exception behind an abort, where it says whose fault that is."""


def threads(text: str) -> list[tuple[bool, Stack]]:
    """Whether each thread wrote the dump, and its stack. The main thread comes last."""

    def plain(escaped: str) -> str:
        return escaped.encode().decode("unicode_escape", errors="replace")

    found = []
    for kind, lines in _THREAD.findall(text):
        frames = [Frame(plain(file), int(line), plain(function)) for file, line, function in _FRAME.findall(lines)]
        found.append((kind != "Thread", without_ours(reversed(frames))))
    return found


def crash(text: str) -> Crash | None:
    """The last crash that a dump shows, or None."""
    _, fatal, report = text.rpartition(_FATAL)
    raised = _uncaught(text)
    if not fatal:
        return Crash("SIGABRT", (), True, raised) if raised else None
    name = next((name for words, name in _SIGNALS.items() if report.startswith(words)), "SIGABRT")
    stacks = threads(report)
    own = next((stack for current, stack in stacks if current and stack), None)
    return Crash(name, own or (stacks[-1][1] if stacks else ()), own is None, raised)


def _uncaught(text: str) -> Raised | None:
    message = "".join(_UNCAUGHT.findall(text)[:1])[:2000]
    if own := frameworks.device_error(message):
        return Raised("C++ exception", own)
    return Raised("C++ exception", message, from_comm=True) if frameworks.WATCHDOG_ABORT.search(message) else None
