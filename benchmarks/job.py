"""job.py FUNCTION ARGUMENT: the ranks of the watcher's benchmarks. Lines that start with `@` are for the benchmark."""

import math
import os
import random
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

GROUP_TIMEOUT = float(os.environ.get("GROUP_TIMEOUT", 600))
FAULTS: dict[str, Callable[[], object]] = {
    "skipped": dist.barrier,
    "mismatch": lambda: None,
    "deadlock": lambda: dist.recv(torch.ones(1), 0),
    "died": lambda: 1 / 0,
}


def tell(name: str, value: object) -> None:
    os.write(1, f"@{name} {value}\n".encode())


def fill_the_journal() -> None:
    for _ in range(4100):
        dist.broadcast(torch.ones(1), 0)
    dist.all_reduce(torch.ones(1))


def fault(cause: str) -> None:
    fill_the_journal()
    faulty = dist.get_rank() == dist.get_world_size() - 2
    if faulty:
        tell("fault", time.monotonic())
        FAULTS[cause]()
    began = time.monotonic()
    try:
        while True:
            if time.monotonic() - began > GROUP_TIMEOUT:
                tell("error", math.inf)
            dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if faulty and cause == "mismatch" else dist.ReduceOp.SUM)
    except RuntimeError:
        tell("error", time.monotonic())
        raise


def idle(state: str) -> None:
    fill_the_journal()
    tell("ready", 0)
    while True:
        if state == "asleep" or (state == "waiting" and dist.get_rank() == 1):
            time.sleep(600)
        elif state == "hung" and dist.get_rank() == 1:
            dist.barrier()
        for _ in range(10):
            dist.all_reduce(torch.ones(1))
        time.sleep(0.1)


def soak(count: str) -> None:
    tensor = torch.zeros(1)
    for done in range(100, int(count) + 1, 100):
        for work in [dist.all_reduce(tensor, async_op=True) for _ in range(99)]:
            work.wait()
        dist.barrier()
        if done % (int(count) // 10) == 0 and dist.get_rank() == 0:
            tell("done", done)
    time.sleep(1)


def steps(slowness: str) -> None:
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    for _ in range(100):
        time.sleep(0.05 * (float(slowness) if dist.get_rank() == 2 else 1) * random.uniform(0.95, 1.05))
        model(torch.ones(2, 8)).sum().backward()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=GROUP_TIMEOUT))
    globals()[sys.argv[1]](sys.argv[2])
    dist.destroy_process_group()
