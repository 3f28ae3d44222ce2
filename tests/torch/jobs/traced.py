"""A job that writes its own execution traces, and tells what it called: traced.py FOLDER"""

import sys

import torch
import torch.distributed as dist
from scenario import allow_fake_calls
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as functional
from torch.profiler import ExecutionTraceObserver, profile

allow_fake_calls()
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
pair = dist.new_group([0, 2])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
observer = ExecutionTraceObserver().register_callback(f"{sys.argv[1]}/rank-{rank}.json")
with profile(execution_trace_observer=observer):
    model(torch.ones(2, 4)).sum().backward()
    functional.all_reduce(torch.ones(5, dtype=torch.float64), "max", dist.group.WORLD).sum()
    if rank != 1:
        dist.broadcast(torch.ones(6, dtype=torch.int16).view(torch.uint8), 2, group=pair)
    dist.all_gather([torch.ones(7, dtype=torch.half) for _ in range(size)], torch.ones(7, dtype=torch.half))
    dist.all_to_all_single(torch.ones(size * (rank + 1), 2), torch.ones(6, 2), [rank + 1] * size, [1, 2, 3])
    dist.scatter(torch.ones(8), [torch.ones(8)] * size if rank == 1 else None, 1)
    ring = [
        dist.P2POp(dist.irecv, torch.ones(9), (rank - 1) % size),
        dist.P2POp(dist.isend, torch.ones(9), (rank + 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    with FakeTensorMode():
        dist.all_reduce(torch.ones(3))
    dist.monitored_barrier()
observer.unregister_callback()
dist.destroy_process_group()
