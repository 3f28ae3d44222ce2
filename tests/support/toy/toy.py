"""A framework of two functions, so that the core is tested in real processes with no other installed."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
_calls = itertools.count()


def init():
    _meet("init")


def collective(op, count=1):
    _meet(f"{op}-{count}")


def _meet(what):
    stem = f"meet-{os.environ.get('MASTER_PORT')}-{next(_calls)}-{what}"
    Path(f"{stem}-{rank}").touch()
    while not all(Path(f"{stem}-{other}").exists() for other in range(size)):
        time.sleep(0.005)


if __name__ == "__main__":  # python -m toy RANKS SCRIPT
    shared = {**os.environ, "WORLD_SIZE": sys.argv[1], "MASTER_PORT": str(os.getpid())}
    ranks = [
        subprocess.Popen([sys.executable, *sys.argv[2:]], env={**shared, "RANK": str(n)})
        for n in range(int(sys.argv[1]))
    ]
    sys.exit(max(process.wait() % 256 for process in ranks))
