"""Building the compiled recorder beside a job that lacks it. Its ranks switch to it once it is built."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import psutil

from rankwatch import cgroup
from rankwatch.journal import spool
from rankwatch.record.compiled import cache

LEAST_MEMORY = 4 << 30
"""The bytes that must be left for a build to start."""

_log = logging.getLogger(__name__)


class Builder:
    """Runs the compiler for the modules that ranks ask for in the spool `folder`, one build at a time."""

    def __init__(self, folder: Path | None, period: float, cgroups: Path = cgroup.ROOT) -> None:
        self._period = period
        self._cgroups = cgroups
        self._folder = folder
        self._due = time.monotonic() + self._period
        self._asked: set[Path] = set()
        self._running: list[psutil.Popen] = []

    def tick(self) -> None:
        """Start a build if one is asked for, and there is memory for it. To overrun a cgroup can end the whole job."""
        if self._folder is None or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._period
        self._running = [process for process in self._running if process.poll() is None]
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            new = set(self._folder.glob(f"*{spool.BUILD}")) - self._asked
            if new and not self._running and cgroup.available_memory(root=self._cgroups) >= LEAST_MEMORY:
                requests = {path: os.fsdecode(path.read_bytes()).split("\n", 1) for path in new}
                python = min(python for _, python in requests.values())
                modules = {path: module for path, (module, wanted) in requests.items() if wanted == python}
                self._asked.update(modules)
                self._start(python, *modules.values())

    def stop(self) -> None:
        """End the build that runs, and start no other."""
        self._due = math.inf
        for process in self._running:
            with contextlib.suppress(OSError, psutil.Error):
                if process.is_running():
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(1)

    def _start(self, python: str, *modules: str) -> None:
        env = {**os.environ, "TMPDIR": str(self._folder), spool.VARIABLE: ""}
        if env.get(cache.FOLDER):
            env[cache.FOLDER] = os.path.abspath(env[cache.FOLDER])
        quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [python, "-m", "rankwatch.record.compiled.build", *modules]
        self._running.append(psutil.Popen(command, env=env, cwd=self._folder, start_new_session=True, **quiet))
        _log.debug("building %s for %s", ", ".join(modules), python)
