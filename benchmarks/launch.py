"""Starting a job with or without rankwatch, and hearing what it says."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

_LIMIT = 180


class Job:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = psutil.Process(process.pid)
        self._lines = process.stdout or ()

    def until(self, start: str) -> str:
        """The rest of the next line that starts so."""
        for line in self._lines:
            if line.startswith(start):
                return line.removeprefix(start).strip()
        raise RuntimeError(f"the job ended without printing {start!r}")

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self.process, *self.process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@contextlib.contextmanager
def launch(
    ranks: int, *arguments: str, watched: bool, group_timeout: float = 600, script: str = "job.py"
) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            *([sys.executable, "-m", "rankwatch", "run", "--"] if watched else []),
            *(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"),
            *("--nproc-per-node", str(ranks), str(Path(__file__).resolve().with_name(script)), *arguments),
        ]
        env = {**os.environ, "TMPDIR": scratch, "GROUP_TIMEOUT": str(group_timeout)}
        with subprocess.Popen(
            command, cwd=scratch, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            job = Job(process)
            timer = threading.Timer(_LIMIT, job.kill)
            timer.start()
            try:
                yield job
            finally:
                timer.cancel()
                job.kill()
