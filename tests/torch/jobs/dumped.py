"""Dumps the Flight Recorder twice, in both forms: after healthy calls, and after a call that rank 1 never makes."""

import contextlib
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json


def dump(name):
    for form, data in (("pickle", _dump_fr_trace()), ("json", _dump_fr_trace_json())):
        Path(f"{name}-{form}").mkdir(exist_ok=True)
        Path(f"{name}-{form}", f"trace_{rank}").write_bytes(data)


dist.init_process_group("gloo")
rank, afterwards = dist.get_rank(), dist.new_group()
dist.barrier()
_dump_fr_trace()  # the first with a stack takes seconds, which would count as the job's own pace
for _ in range(5):
    dist.all_reduce(torch.ones(8))
    dist.gather(torch.ones(2), list(torch.ones(3, 2)) if rank == 1 else None, dst=1)
    dist.scatter(torch.ones(2), list(torch.ones(3, 2)) if rank == 2 else None, src=2)
    dist.all_to_all_single(torch.ones(6), torch.ones(3 * (rank + 1)), [1, 2, 3], [rank + 1] * 3)
    dist.barrier()
dump("healthy")
if rank != 1:
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=2.5)  # long enough for a hang, as 2.16's dumps show only the group's timeout
    with contextlib.suppress(RuntimeError):
        dist.group.WORLD.allreduce([torch.ones(8)], options).wait()  # !
    time.sleep(0.1)  # gloo retires a call a moment after it has returned
dump("hung")
dist.barrier(afterwards)  # keeps rank 1 alive while the others wait
