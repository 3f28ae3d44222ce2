"""How much later a Python that never becomes a rank starts under rankwatch, beside one that is not watched."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

PAIRS = 200


def seconds_to_run(env: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=env, check=True)
    return time.perf_counter() - began


def compare(bare: dict[str, str]) -> None:
    pairs = [(seconds_to_run(bare), seconds_to_run(dict(os.environ))) for _ in range(PAIRS)]
    alone = statistics.median(first for first, _ in pairs)
    added = statistics.median(second - first for first, second in pairs)
    print(f"unwatched {alone * 1e3:.1f} ms, watched {added * 1e3:+.1f} ms, {(alone + added) / alone:.2f} times")


if sys.argv[1:]:
    compare({"PATH": os.environ["PATH"]})
else:
    with tempfile.TemporaryDirectory() as scratch:
        watch = [sys.executable, "-m", "rankwatch", "run", "--dir", scratch, "--"]
        subprocess.run([*watch, sys.executable, __file__, "watched"], check=True, timeout=300)
