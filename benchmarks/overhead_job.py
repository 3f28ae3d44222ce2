"""overhead_job.py gloo|nccl|paddle: a rank that does what each line of its input says, and answers with a number."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

KIND, RANK, SIZE = sys.argv[1], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAYERS, WIDTH, BATCH = 8, 512, 128
CALLS, ROUNDS = 200, 10

peers = [
    subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "RANK": str(rank)}, stdin=subprocess.PIPE)
    for rank in range(1, SIZE if RANK == 0 else 0)
]
cores = sorted(os.sched_getaffinity(0))
if KIND != "nccl":
    os.sched_setaffinity(0, {cores[-1 - RANK % len(cores)]})  # or else the scheduler's choices drown the difference


def imported(name: str) -> tuple[Any, float]:
    """A module, and the CPU of its import, less what rankwatch's hooks took of that."""
    spent = -time.process_time()
    if attach := sys.modules.get("rankwatch.record.attach"):
        plugins, hook = attach.plugins(), attach.plugins().call

        def timed(*args: Any, **kwargs: Any) -> Any:
            nonlocal spent
            spent += time.process_time()
            results = hook(*args, **kwargs)
            spent -= time.process_time()
            return results

        plugins.call = timed
    module = importlib.import_module(name)
    if attach:
        del plugins.call
    return module, spent + time.process_time()


for module in ("dataclasses", "hashlib", "importlib.metadata", "json", "pathlib"):
    importlib.import_module(module)  # rankwatch only brings these forward: the frameworks import them too
os.environ.update(PADDLE_TRAINER_ID=str(RANK), PADDLE_CURRENT_ENDPOINT=f"127.0.0.1:{RANK + 1}")
dist, importing = imported("paddle.distributed" if KIND == "paddle" else "torch.distributed")
framework = sys.modules[dist.__name__.partition(".")[0]]
if KIND == "nccl":
    framework.cuda.set_device(RANK)
if KIND == "paddle":
    dist.init_parallel_env()
else:
    dist.init_process_group(KIND)

synchronize = framework.cuda.synchronize if KIND == "nccl" else lambda: None
place = {"device": "cuda"} if KIND == "nccl" else {}
tensor = framework.zeros([1], **place)
all_reduce = dist.all_reduce

if KIND == "paddle" and SIZE == 1:  # Paddle makes no group of one, and its functions would pass such a group by
    from rankwatch.record import attach

    core = framework.base.core
    store = core.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), True, 1, 30)
    group = dist.collective.Group(0, 1, [0], core.ProcessGroupGloo.create(store, 0, 1, 1))
    if attach.recorder:
        attach.recorder.groups.bind(group, attach.recorder.groups.enter("alone", 0, 1))

    def all_reduce(tensor: Any) -> None:
        group.process_group.all_reduce(tensor, core.ReduceOp.SUM, True).wait()


def below(frames: int) -> None:
    """The frames are new for each call, as in a model's forward."""
    if frames:
        below(frames - 1)
    else:
        all_reduce(tensor)


def call(depth: str) -> float:
    """The calling thread's CPU. The depth counts this script's frames."""
    frames, start = int(depth) - 3, time.thread_time()
    for _ in range(CALLS):
        below(frames)
    seconds = time.thread_time() - start
    synchronize()
    return seconds / CALLS


def waited(tensor: Any) -> None:
    dist.all_reduce(tensor, async_op=True).wait()


def on_nccl(how: str) -> str:
    """The CPU of a call 30 frames deep: on the calling thread, and on torch's and rankwatch's other threads."""
    global all_reduce
    all_reduce, frames = (dist.all_reduce, 27) if how == "sync" else (waited, 26)
    own, others = 0.0, -other_threads()
    for _ in range(ROUNDS):
        own -= time.thread_time()
        for _ in range(CALLS):
            below(frames)
        own += time.thread_time()
        synchronize()
    time.sleep(0.15)  # until NCCL's watchdog and the polling thread have seen every call end
    return f"{own / CALLS / ROUNDS} {(others + other_threads()) / CALLS / ROUNDS}"


def other_threads() -> float:
    """The simulator's streams stand for the GPU, and are left out."""
    seconds = 0.0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(thread.name) != os.getpid() and not (thread / "comm").read_text().startswith("simgpu"):
                seconds += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


@functools.cache
def model(how: str) -> tuple[Any, Any]:
    layers = [framework.nn.Linear(WIDTH, WIDTH, **place) for _ in range(LAYERS)]
    whole = framework.nn.Sequential(*layers)
    if KIND == "paddle":
        return framework.DataParallel(whole), framework.optimizer.SGD(1e-9, whole.parameters())
    if how == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(tensor.device.type, (SIZE,))
        for module in (*layers, whole):
            fully_shard(module, mesh=mesh)
    else:
        whole = framework.nn.parallel.DistributedDataParallel(whole)
    return whole, framework.optim.SGD(whole.parameters(), 1e-9)


def step(how: str) -> float:
    net, optimizer = model(how)
    clear = optimizer.clear_grad if KIND == "paddle" else optimizer.zero_grad
    for _ in range(2):  # the first warms the caches, and brings the ranks into step
        start = time.perf_counter()
        net(framework.ones([BATCH, WIDTH], **place)).mean().backward()
        optimizer.step()
        clear()
        synchronize()
    return time.perf_counter() - start


def started(_: str) -> float:
    """Its CPU up to the end of its first call, but for the framework's import, which varies too much."""
    below(0)
    return time.process_time() - importing


def memory(_: str) -> float:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * os.sysconf("SC_PAGESIZE")


ORDERS: dict[str, Callable[[str], object]] = {one.__name__: one for one in (call, on_nccl, step, started, memory)}
for line in sys.stdin:
    for peer in peers:
        os.write(peer.stdin.fileno(), line.encode())
    name, _, argument = line.strip().partition(" ")
    answer = ORDERS[name](argument)
    if RANK == 0:
        print(f"@{answer}", flush=True)
for peer in peers:
    peer.communicate()
