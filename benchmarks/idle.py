"""The watcher's share of a core and its memory, beside those of torchrun's agent in the same run."""

import time

import psutil
from launch import launch

SETTLE = 5
WINDOW = 20


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])  # with the py-spy runs that it has waited for


print(f"{'4 ranks':10}{'watcher':>18}{'torchrun':>18}   CPU ratio")
for state in ("asleep", "waiting", "hung", "training"):
    with launch(4, "idle", state, watched=True) as job:
        job.until("@ready")
        time.sleep(SETTLE)
        pair = [job.process, next(child for child in job.process.children() if child.children())]
        before = list(map(cpu_seconds, pair))
        time.sleep(WINDOW)
        shares = [(cpu_seconds(process) - start) / WINDOW for process, start in zip(pair, before, strict=True)]
        cells = (f"{share:10.2%}{p.memory_info().rss >> 20:5} MB" for share, p in zip(shares, pair, strict=True))
        print(f"{state:10}{''.join(cells)}{shares[0] / max(shares[1], 0.01 / WINDOW):9.1f}", flush=True)
