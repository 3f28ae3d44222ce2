"""A job that starts with no compiled recorder, and gets one as from its watcher: switched.py BUILT BACKEND"""

import os
import shutil
import sys
import threading
import time
from pathlib import Path

import device
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankwatch.journal import spool


def step_runs_python():
    """Its only call is made in backward."""
    modules = set()

    def profile(frame, *_):
        modules.add(frame.f_globals["__name__"])

    loss = model(torch.ones(2, 4)).sum()
    loss.register_hook(lambda _: sys.setprofile(profile))
    loss.backward()
    sys.setprofile(None)
    time.sleep(0.1)
    return any(name.startswith("rankwatch") for name in modules)


def provide():
    for library in Path(sys.argv[1]).glob("*.so"):
        shutil.copy(library, os.environ["RANKWATCH_CACHE"])
        Path(os.environ[spool.VARIABLE], library.stem + spool.BUILT).touch()


def beat():
    while not is_over.wait(0.05):
        dist.barrier(alone)


if sys.argv[2] == "nccl":
    device.set_up()
dist.init_process_group(sys.argv[2])
model = DistributedDataParallel(torch.nn.Linear(4, 4), init_sync=False)
alone, is_over = dist.new_subgroups(1, backend="gloo")[0], threading.Event()
heart = threading.Thread(target=beat)
heart.start()
assert all(step_runs_python() for _ in range(3))
if dist.get_rank() == 0:
    provide()
assert all(step_runs_python() for _ in range(12)), "it switched under a thread that makes calls"
is_over.set()
heart.join()
assert not [step_runs_python() for _ in range(15)][-1]
dist.destroy_process_group()
