"""Starting a Python program as the ranks of a job on this machine."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import psutil

from rankwatch.frameworks import rank_variables

Processes = Sequence["subprocess.Popen[bytes]"]


@contextlib.contextmanager
def start_ranks(
    ranks: int,
    arguments: Sequence[str],
    *,
    launcher: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    output: IO[Any] | None = None,
) -> Iterator[Processes]:
    """Run `python ARGUMENTS` with a launcher's variables, or under one. What still runs at the end is killed.

    with start_ranks(3, ["job.py"], launcher=["mpiexec", "-n", "{ranks}"]) as processes:
        statuses = wait_for_ranks(processes)
    """
    command = [*(word.replace("{ranks}", str(ranks)) for word in launcher), sys.executable, *arguments]
    shared = {"OMP_NUM_THREADS": "1", **os.environ, **(environment or {})}
    port = _free_port()
    with contextlib.ExitStack() as cleanup:
        processes = []
        for place in [{}] if launcher else [rank_variables(rank, ranks, port) for rank in range(ranks)]:
            env = {**shared, **place}
            processes.append(subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output))
            cleanup.callback(_end, processes[-1])
        yield processes


def wait_for_ranks(processes: Processes, timeout: float = float("inf"), grace: float = 10.0) -> list[int | None]:
    """Wait for the ranks, and return their statuses, with None for one that still runs.

    Once one has failed the others wait in vain, and get `grace` seconds more.
    """
    deadline = time.monotonic() + timeout
    while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
        deadline = min(deadline, time.monotonic() + grace) if any(statuses) else deadline
        time.sleep(0.05)
    return statuses


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        process.kill()
        process.wait()
