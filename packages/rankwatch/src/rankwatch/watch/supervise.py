"""One `rankwatch run`, from the launch to the exit status."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from rankwatch.plugins import Plugins
from rankwatch.verdict import Verdict
from rankwatch.watch.environment import Spool
from rankwatch.watch.job import ENDING, Job
from rankwatch.watch.watcher import Options, Voice, Watcher

FAULT_STATUS = 3
_INSISTED = 5.0
"""Ranks that are blocked in native code never see Ctrl-C. They get this long once it is clear that they will not."""
_HEAD_START = 0.5
"""A signal to the process group can end a rank before the watcher has been woken by it."""


class Outcome(NamedTuple):
    status: int
    verdict: Verdict | None
    is_relayed: bool = False


def supervise(command: Sequence[str], options: Options, plugins: Plugins, voice: Voice) -> Outcome:
    """Raises OSError if the command cannot be started, and for nothing else."""
    try:
        spool = Spool()
    except OSError as error:
        spool = None
        voice.warn(f"cannot make a folder for journals ({error.strerror}; see TMPDIR); the job runs unwatched")
    try:
        job = Job(
            command, spool.environment() if spool else os.environ, spool.note_status if spool else lambda *_: None
        )
        watcher = Watcher(options, spool.path if spool else None, plugins, voice)
        watcher.start()
        interrupted = _follow(job, watcher)
        own_status = job.status
        verdict = _finish(watcher, voice)
        failed = options.kill and (watcher.wants_end or (verdict is not None and verdict.proven))
        if interrupted or failed:
            job.end()
        job.close()
        if interrupted and own_status is None:
            return Outcome(128 + interrupted, verdict, watcher.is_relaying)
        return Outcome(own_status or (FAULT_STATUS if failed else 0), verdict, watcher.is_relaying)
    finally:
        if spool:
            spool.remove()


def _follow(job: Job, watcher: Watcher) -> int:
    """Return when the job has ended or has to, with the last signal that told it to."""
    interrupted, deadline = 0, float("inf")
    while job.status is None and not watcher.wants_end and time.monotonic() < deadline:
        number = job.wait(0.25)
        if number in ENDING:
            watcher.watchdog.interruptions.append(time.monotonic() - _HEAD_START)
            if watcher.is_hung or number == interrupted == signal.SIGINT:
                deadline = min(deadline, time.monotonic() + _INSISTED)
            interrupted = number
        if number:
            job.forward(number)
    return interrupted


def _finish(watcher: Watcher, voice: Voice) -> Verdict | None:
    try:
        return watcher.finish()
    except Exception as error:
        voice.warn(f"no verdict, as the watcher stopped on {type(error).__name__}: {error}")
        return None
