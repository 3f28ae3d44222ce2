"""Running a job on this machine to its end, with its output kept."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwatch.spawn import start_ranks, wait_for_ranks


@dataclass(frozen=True)
class Finished:
    """A job that has ended, with all that it printed."""

    statuses: tuple[int | None, ...]
    """Of each rank, or of the launcher; None for one that had to be killed."""
    output: str


def run_ranks(
    ranks: int,
    arguments: Sequence[str],
    *,
    launcher: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
    timeout: float = 300.0,
) -> Finished:
    """Run `python ARGUMENTS` with a launcher's variables, or under one, in whose words `{ranks}` is replaced.

    run_ranks(3, ["job.py"], launcher=["mpiexec", "-n", "{ranks}"])
    """
    with (
        tempfile.TemporaryFile("a+", errors="replace") as output,
        start_ranks(ranks, arguments, launcher=launcher, environment=environment, output=output) as processes,
    ):
        statuses = wait_for_ranks(processes, timeout)
        output.seek(0)
        return Finished(tuple(statuses), output.read())
