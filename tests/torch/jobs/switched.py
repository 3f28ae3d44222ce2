"""A job that starts with no compiled recorder, and gets one as from its watcher: switched.py BUILT BACKEND"""

import os
import shutil
import sys
import time
from pathlib import Path

import device
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankwatch.journal import spool


def step_runs_python():
    modules = set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals["__name__"]))
    work = dist.all_reduce(torch.ones(3), async_op=True)
    model(torch.ones(2, 4)).sum().backward()
    work.wait()
    sys.setprofile(None)
    return any(name.startswith("rankwatch") for name in modules)


if sys.argv[2] == "nccl":
    device.set_up()
dist.init_process_group(sys.argv[2])
model = DistributedDataParallel(torch.nn.Linear(4, 4), init_sync=False)
ran_python = []
for step in range(30):
    if step == 5 and dist.get_rank() == 0:
        for library in Path(sys.argv[1]).glob("*.so"):
            shutil.copy(library, os.environ["RANKWATCH_CACHE"])
            Path(os.environ[spool.VARIABLE], library.stem + spool.BUILT).touch()
    ran_python.append(step_runs_python())
    time.sleep(0.1)
assert all(ran_python[:5]) and not any(ran_python[-3:]), ran_python
dist.destroy_process_group()
