"""The kit's pytest side: one job runs every check, and each check is a test."""

from __future__ import annotations

import functools
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import pytest

from rankwatch.backend import OPS
from rankwatch.testing.behaviours import BEHAVIOURS
from rankwatch.testing.ranks import Finished, run_ranks

_MOST_SHOWN = 20


class Conformance:
    """The tests of a backend. Subclass it in a test module.

    class TestMpi(Conformance):
        backend = "mpi"
        launcher = ("mpiexec", "-n", "{ranks}")
    """

    backend: ClassVar[str]
    device: ClassVar[str] = "cpu"
    ranks: ClassVar[int] = 3
    launcher: ClassVar[Sequence[str]] = ()
    """Without one, each rank is started with torchrun's and Paddle's variables."""
    environment: ClassVar[Mapping[str, str]] = {}
    timeout: ClassVar[float] = 600.0
    """For the whole job."""

    @pytest.mark.parametrize("op", OPS)
    def test_op_agrees_with_numpy_or_is_refused(self, op: str) -> None:
        """Report the check of one op's results."""
        self._report(op)

    @pytest.mark.parametrize("behaviour", BEHAVIOURS)
    def test_behaviour(self, behaviour: str) -> None:
        """Report one check of laziness, timeouts, closing or threads."""
        self._report(behaviour)

    def test_job_ends_cleanly(self) -> None:
        """Require every rank to have exited with status 0."""
        job, _ = self._job()
        if any(status != 0 for status in job.statuses):
            pytest.fail(f"the job ended with {job.statuses}:\n{job.output[-4000:]}", pytrace=False)

    def _report(self, check: str) -> None:
        job, results = self._job()
        failures = [f"rank {rank}: {failure}" for rank, own in enumerate(results) for failure in own.get(check, ())]
        if any(check not in own for own in results):
            failures.append(f"the job ended with {job.statuses} before this check had:\n{job.output[-4000:]}")
        if failures:
            hidden = len(failures) - _MOST_SHOWN
            pytest.fail("\n".join([*failures[:_MOST_SHOWN], *[f"and {hidden} more"] * (hidden > 0)]), pytrace=False)

    @classmethod
    @functools.cache
    def _job(cls) -> tuple[Finished, list[dict[str, list[str]]]]:
        if cls.ranks < 3:
            raise ValueError(f"ranks is {cls.ranks}; overlapping groups need at least 3")
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["-m", "rankwatch.testing.job", cls.backend, cls.device, str(cls.ranks), folder]
            options = {"launcher": cls.launcher, "environment": {"TMPDIR": folder, **cls.environment}}
            job = run_ranks(cls.ranks, arguments, timeout=cls.timeout, **options)  # type: ignore[arg-type]
            paths = [Path(folder, f"{rank}.json") for rank in range(cls.ranks)]
            return job, [json.loads(path.read_text()) if path.exists() else {} for path in paths]
