"""A job file holds many scenarios: functions of a rank, of which its first argument names one."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist


def play(scenarios, backend="gloo", **options):
    timeout = timedelta(seconds=float(os.environ.get("GROUP_TIMEOUT", 300)))
    dist.init_process_group(backend, timeout=timeout, **options)
    scenarios[sys.argv[1]](dist.get_rank())
    if dist.is_initialized():
        dist.destroy_process_group()
