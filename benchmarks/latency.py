"""Seconds from a fault to its verdict with default settings, beside PyTorch's first error on a waiting rank."""

import math
import statistics
import time

from launch import launch

RUNS = 5
GROUP_TIMEOUT = 20


def verdict_after(cause: str) -> float:
    with launch(3, "fault", cause, watched=True) as job:
        began = float(job.until("@fault"))
        job.until(f"  Cause: {cause}, proven")
        return time.monotonic() - began


def error_after(cause: str) -> float:
    with launch(3, "fault", cause, watched=False, group_timeout=GROUP_TIMEOUT) as job:
        began = float(job.until("@fault"))
        return float(job.until("@error")) - began


print(f"{'cause':10}{'median':>8}{'worst':>8}   PyTorch alone, with a {GROUP_TIMEOUT} s timeout")
for cause in ("skipped", "mismatch", "deadlock", "died"):
    times = [verdict_after(cause) for _ in range(RUNS)]
    median = statistics.median(times)
    seconds = error_after(cause)
    alone = "no error" if math.isinf(seconds) else f"{seconds:.1f} s, {seconds / median:.1f} times the verdict's"
    print(f"{cause:10}{median:6.2f} s{max(times):6.2f} s   {alone}", flush=True)
