"""api_job.py FUNCTION ARGUMENT: the ranks of the API's benchmarks."""

import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from job import GROUP_TIMEOUT, tell

import rankwatch

GROUPS = 1000
CALLS = 20_000


def declare(how: str) -> None:
    world, process, members = rankwatch.init("torch"), psutil.Process(), list(range(dist.get_world_size()))
    make = {"api": lambda name: world.subgroup(members, name), "torch": lambda _: dist.new_group(members)}[how]
    dist.barrier()
    before, start = (process.num_fds(), process.num_threads()), time.perf_counter()
    groups = [make(f"group-{number}") for number in range(GROUPS)]
    seconds = time.perf_counter() - start
    if world.rank == 0:
        tell("seconds", seconds)
        tell("descriptors", process.num_fds() - before[0])
        tell("threads", process.num_threads() - before[1])
    dist.barrier()
    del groups


def overlap(how: str) -> None:
    """Each of three pairs is declared by its members alone, rank 1's in the other order, and then used."""
    world = rankwatch.init("torch")
    pairs = [pair for pair in ([0, 1], [1, 2], [0, 2]) if world.rank in pair]
    dist.barrier()
    start, groups = time.perf_counter(), {}
    try:
        for pair in pairs[::-1] if world.rank == 1 else pairs:
            groups[str(pair)] = (
                world.subgroup(pair)
                if how == "api"
                else dist.new_group(pair, timedelta(seconds=GROUP_TIMEOUT), use_local_synchronization=True)
            )
        for pair in pairs:
            dist.all_reduce(torch.ones(1), group=getattr(groups[str(pair)], "native", groups[str(pair)]))
        dist.barrier()
    except RuntimeError:
        tell("seconds", float("inf"))
    else:
        tell("seconds", time.perf_counter() - start)


def call(_: str) -> None:
    world, part, whole = rankwatch.init("torch"), torch.zeros(1), torch.zeros(dist.get_world_size())
    other, peer = whole.clone(), 1 - world.rank
    both: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "all_reduce": (lambda: dist.all_reduce(part), lambda: world.all_reduce(part)),
        "all_reduce, async and wait": (
            lambda: dist.all_reduce(part, async_op=True).wait(),
            lambda: world.all_reduce(part, async_op=True).wait(),
        ),
        "reduce": (lambda: dist.reduce(part, 0), lambda: world.reduce(part, 0)),
        "gather": (lambda: dist.gather(part, [whole], 0), lambda: world.gather(whole, part, 0)),
        "scatter": (lambda: dist.scatter(part, [whole], 0), lambda: world.scatter(part, whole, 0)),
        "broadcast": (lambda: dist.broadcast(part, 0), lambda: world.broadcast(part, 0)),
        "all_gather": (lambda: dist.all_gather_single(whole, part), lambda: world.all_gather(whole, part)),
        "reduce_scatter": (lambda: dist.reduce_scatter_single(part, whole), lambda: world.reduce_scatter(part, whole)),
        "all_to_all": (lambda: dist.all_to_all_single(other, whole), lambda: world.all_to_all(other, whole)),
        "barrier": (dist.barrier, world.barrier),
    }
    if world.size == 2:
        first, second = ("send", "recv") if world.rank == 0 else ("recv", "send")
        both = {
            "all_reduce": both["all_reduce"],
            "a round trip of four calls": tuple(
                lambda on=on: (getattr(on, first)(part, peer), getattr(on, second)(part, peer)) for on in (dist, world)
            ),
        }
    for name, calls in both.items():
        times: tuple[list[float], list[float]] = ([], [])
        for number in range(2 * CALLS):
            side = (number + number // 2) % 2  # each follows the other as often as itself
            start = time.perf_counter()
            calls[side]()
            times[side].append(time.perf_counter() - start)
        if world.rank == 0:
            print("@call", *map(statistics.median, times), name, flush=True)
    if world.rank == 0:
        tell("call", "")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](sys.argv[2])
