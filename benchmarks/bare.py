"""bare.py [torch|paddle|mpi]: the median that `rankwatch bench` gives, beside a bare loop's, in turns in one job."""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from rankwatch import tools
from rankwatch_bench.job import launch
from rankwatch_bench.job.context import RankContext
from rankwatch_bench.measure.settings import Sweep
from rankwatch_bench.measure.trial import Trial

SIZES = (8, 1 << 10, 64 << 10, 4 << 20)
COLLECTIVES = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "sendrecv")
FLAGS = SimpleNamespace(iterations=20, warmup=5, check=False, through_api=False)
SECONDS = 4.0
RANKS = 2

Calls = dict[str, Callable[[], object]]


def on_torch(context: RankContext, given: Any, taken: Any) -> Calls:
    import torch.distributed as dist

    peer = 1 - context.rank
    both = [dist.P2POp(dist.isend, given, peer), dist.P2POp(dist.irecv, taken, peer)]
    return {
        "all_reduce": lambda: dist.all_reduce(given),
        "broadcast": lambda: dist.broadcast(given, 0),
        "reduce": lambda: dist.reduce(given, 0),
        "all_gather": lambda: dist.all_gather_single(taken, given),
        "reduce_scatter": lambda: dist.reduce_scatter_single(taken, given),
        "all_to_all": lambda: dist.all_to_all_single(taken, given),
        "send": there_and_back(context, partial(dist.send, given, peer), partial(dist.recv, taken, peer)),
        "sendrecv": lambda: [work.wait() for work in dist.batch_isend_irecv(both)],
    }


def on_paddle(context: RankContext, given: Any, taken: Any) -> Calls:
    """Its gloo has no reduce_scatter or all_to_all, and hangs on a symmetric batch."""
    import paddle.distributed as dist

    peer = 1 - context.rank
    return {
        "all_reduce": lambda: dist.all_reduce(given),
        "broadcast": lambda: dist.broadcast(given, 0),
        "reduce": lambda: dist.reduce(given, 0),
        "all_gather": lambda: dist.stream.all_gather(taken, given),
        "send": there_and_back(context, partial(dist.send, given, peer), partial(dist.recv, taken, peer)),
    }


def on_mpi(context: RankContext, given: Any, taken: Any) -> Calls:
    from mpi4py import MPI

    world, peer = MPI.COMM_WORLD, 1 - context.rank
    return {
        "all_reduce": lambda: world.Allreduce(MPI.IN_PLACE, given),
        "broadcast": lambda: world.Bcast(given, 0),
        "reduce": (lambda: world.Reduce(given, None)) if context.rank else lambda: world.Reduce(MPI.IN_PLACE, given),
        "all_gather": lambda: world.Allgather(given, taken),
        "reduce_scatter": lambda: world.Reduce_scatter_block(given, taken),
        "all_to_all": lambda: world.Alltoall(given, taken),
        "send": there_and_back(context, partial(world.Send, given, peer), partial(world.Recv, taken, peer)),
        "sendrecv": lambda: world.Sendrecv(given, peer, 0, taken, peer),
    }


def there_and_back(
    context: RankContext, send: Callable[[], object], recv: Callable[[], object]
) -> Callable[[], object]:
    first, second = (recv, send) if context.rank else (send, recv)
    return lambda: (first(), second())


def bare_loop(context: RankContext, call: Callable[[], object]) -> list[float]:
    context.barrier(context.world)
    times = []
    for _ in range(FLAGS.warmup + FLAGS.iterations):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[FLAGS.warmup :]


def compare(backend: str, context: RankContext, collective: str, size: int) -> str:
    """The ratio to the bare loop, and in brackets that of a second bare loop, which shows the noise."""
    sweep = Sweep(collective, (context.world.members,), "float32", "sum" * ("reduce" in collective), 0, ())
    count, ways = size // sweep.bytes(1), 2 if collective == "send" else 1

    calls_on = partial(globals()[f"on_{backend}"], context)
    if collective not in calls_on(*[context.allocate(1, "float32")] * 2):
        return ""
    # All use the same buffers, as where a large one lies in memory makes a difference.
    trial = Trial(context, context.world, sweep, count)
    given, taken = (
        next((buffer for request in trial.requests if (buffer := getattr(request, end)) is not None), None)
        for end in ("input", "output")
    )
    call = calls_on(given, taken)[collective]

    def turn_of(side: int) -> list[float]:
        return bare_loop(context, call) if side else [seconds * ways for seconds in trial.run(FLAGS).seconds]

    times: list[list[float]] = [[], [], []]
    end, orders = time.monotonic() + SECONDS, list(itertools.permutations(range(3)))
    while context.side_channel.broadcast(time.monotonic() < end, bool):
        for side in itertools.chain(*orders):
            times[side] += turn_of(side)
    medians = context.side_channel.gather(list(map(statistics.median, times)), list[float])
    ours, bare, again = map(statistics.fmean, zip(*medians, strict=True)) if medians else (1, 1, 1)
    return f"{bare / ways * 1e6:9.1f} us {ours / bare:5.2f} ({again / bare:4.2f})"


def work(backend: str, context: RankContext) -> int:
    context.connect(context.world)
    lines = [f"{backend:16}" + "".join(f"{size:>23,} B" for size in SIZES)]
    lines += (f"{op:16}" + "".join(compare(backend, context, op, size) for size in SIZES) for op in COLLECTIVES)
    if context.rank == 0:
        print(*lines, sep="\n")
    return 0


if __name__ == "__main__":
    name = (*sys.argv, "torch")[1]
    if sys.argv[2:]:
        sys.exit(launch.run_as_rank(launch.LaunchOptions(name, RANKS, "cpu", 60), partial(work, name)))
    with tools.start_ranks(RANKS, [__file__, name, "rank"], launcher=tools.offer(name).launcher) as ranks:
        sys.exit(any(status != 0 for status in tools.wait_for_ranks(ranks, 900)))
