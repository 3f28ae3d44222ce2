"""Seconds from a fault to its verdict with default settings, beside PyTorch's first error on a waiting rank."""

import math
import statistics
import time

from launch import launch

RUNS = 5
GROUP_TIMEOUT = 20


def verdict_after(cause: str, nodes: int) -> float:
    with launch(2 + nodes, "fault", cause, watched=True, nodes=nodes) as job:
        began = float(job.until("@fault"))
        job.until(f"  Cause: {cause}, proven")
        return time.monotonic() - began


def error_after(cause: str) -> float:
    with launch(3, "fault", cause, watched=False, group_timeout=GROUP_TIMEOUT) as job:
        began = float(job.until("@fault"))
        return float(job.until("@error")) - began


print(f"{'':10}{'one node':>16}{'two nodes':>16}")
print(f"{'cause':10}{'  median   worst' * 2}   PyTorch alone, with a {GROUP_TIMEOUT} s timeout")
for cause in ("skipped", "mismatch", "deadlock", "died"):
    one, two = ([verdict_after(cause, nodes) for _ in range(RUNS)] for nodes in (1, 2))
    seconds = error_after(cause)
    alone = "no error" if math.isinf(seconds) else f"{seconds:.1f} s, {seconds / statistics.median(one):.1f} times"
    cells = (f"{statistics.median(times):6.2f} s{max(times):6.2f} s" for times in (one, two))
    print(f"{cause:10}{''.join(cells)}   {alone}", flush=True)
