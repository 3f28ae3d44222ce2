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
from rankwatch_bench.job.team import Team
from rankwatch_bench.measure.settings import Sweep
from rankwatch_bench.measure.trial import Trial

SIZES = (8, 1 << 10, 64 << 10, 4 << 20)
COLLECTIVES = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "sendrecv")
FLAGS = SimpleNamespace(iterations=20, warmup=5, check=True, through_api=False)
SECONDS = 2.0
RANKS = 2

Calls = dict[str, Callable[[], object]]


def on_torch(team: Team, part: Any, other: Any, whole: Any, spare: Any) -> Calls:
    import torch.distributed as dist

    peer = 1 - team.rank
    both = [dist.P2POp(dist.isend, part, peer), dist.P2POp(dist.irecv, other, peer)]
    return {
        "all_reduce": lambda: dist.all_reduce(part),
        "broadcast": lambda: dist.broadcast(part, 0),
        "reduce": lambda: dist.reduce(part, 0),
        "all_gather": lambda: dist.all_gather_single(whole, part),
        "reduce_scatter": lambda: dist.reduce_scatter_single(part, whole),
        "all_to_all": lambda: dist.all_to_all_single(spare, whole),
        "send": there_and_back(team, partial(dist.send, part, peer), partial(dist.recv, other, peer)),
        "sendrecv": lambda: [work.wait() for work in dist.batch_isend_irecv(both)],
    }


def on_paddle(team: Team, part: Any, other: Any, whole: Any, spare: Any) -> Calls:
    """Its gloo has no reduce_scatter or all_to_all, and hangs on a symmetric batch."""
    import paddle.distributed as dist

    peer = 1 - team.rank
    return {
        "all_reduce": lambda: dist.all_reduce(part),
        "broadcast": lambda: dist.broadcast(part, 0),
        "reduce": lambda: dist.reduce(part, 0),
        "all_gather": lambda: dist.stream.all_gather(whole, part),
        "send": there_and_back(team, partial(dist.send, part, peer), partial(dist.recv, other, peer)),
    }


def on_mpi(team: Team, part: Any, other: Any, whole: Any, spare: Any) -> Calls:
    from mpi4py import MPI

    world, peer = MPI.COMM_WORLD, 1 - team.rank
    return {
        "all_reduce": lambda: world.Allreduce(MPI.IN_PLACE, part),
        "broadcast": lambda: world.Bcast(part, 0),
        "reduce": (lambda: world.Reduce(part, None)) if team.rank else lambda: world.Reduce(MPI.IN_PLACE, part),
        "all_gather": lambda: world.Allgather(part, whole),
        "reduce_scatter": lambda: world.Reduce_scatter_block(whole, part),
        "all_to_all": lambda: world.Alltoall(whole, spare),
        "send": there_and_back(team, partial(world.Send, part, peer), partial(world.Recv, other, peer)),
        "sendrecv": lambda: world.Sendrecv(part, peer, 0, other, peer),
    }


def there_and_back(team: Team, send: Callable[[], object], recv: Callable[[], object]) -> Callable[[], object]:
    first, second = (recv, send) if team.rank else (send, recv)
    return lambda: (first(), second())


def bare_loop(team: Team, call: Callable[[], object]) -> list[float]:
    team.line_up(team.world)
    times = []
    for _ in range(FLAGS.warmup + FLAGS.iterations):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times[FLAGS.warmup :]


def compare(backend: str, team: Team, collective: str, size: int) -> str:
    """The ratio to the bare loop, and in brackets that of a second bare loop, which shows the noise."""
    sweep = Sweep(collective, (team.world.members,), "float32", "sum" * ("reduce" in collective), 0, ())
    count, ways = size // sweep.bytes(1), 2 if collective == "send" else 1

    def bare_calls() -> Calls:
        buffers = (team.allocate(n, "float32") + 1 for n in (count, count, count * RANKS, count * RANKS))
        return globals()[f"on_{backend}"](team, *buffers)

    def turn_of(side: int) -> list[float]:
        """With new buffers, as where a large one lies in memory makes a difference."""
        if side:
            return bare_loop(team, bare_calls()[collective])
        return [seconds * ways for seconds in Trial(team, team.world, sweep, count).run(FLAGS).seconds]

    if collective not in bare_calls():
        return ""
    times: list[list[float]] = [[], [], []]
    end, orders = time.monotonic() + SECONDS, list(itertools.permutations(range(3)))
    while team.board.broadcast(time.monotonic() < end, bool):
        for side in itertools.chain(*orders):
            times[side] += turn_of(side)
    medians = team.board.gather(list(map(statistics.median, times)), list[float])
    ours, bare, again = map(statistics.fmean, zip(*medians, strict=True)) if medians else (1, 1, 1)
    return f"{bare / ways * 1e6:9.1f} us {ours / bare:5.2f} ({again / bare:4.2f})"


def work(backend: str, team: Team) -> int:
    team.connect(team.world)
    lines = [f"{backend:16}" + "".join(f"{size:>23,} B" for size in SIZES)]
    lines += (f"{op:16}" + "".join(compare(backend, team, op, size) for size in SIZES) for op in COLLECTIVES)
    if team.rank == 0:
        print(*lines, sep="\n")
    return 0


if __name__ == "__main__":
    name = (*sys.argv, "torch")[1]
    if sys.argv[2:]:
        sys.exit(launch.run_as_rank(launch.Options(name, RANKS, "cpu", 60), partial(work, name)))
    with tools.start_ranks(RANKS, [__file__, name, "rank"], launcher=tools.offer(name).launcher) as ranks:
        sys.exit(any(status != 0 for status in tools.wait_for_ranks(ranks, 900)))
