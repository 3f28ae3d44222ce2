"""A job file holds many scenarios: functions of a rank, of which its first argument names one."""

import importlib
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def allow_fake_calls():
    """torch 2.8 has no kernels for calls on meta and fake tensors until this is imported."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "Meta"):
        importlib.import_module("torch.distributed._tools.fake_collectives")


def play(scenarios, backend="gloo", **options):
    timeout = timedelta(seconds=float(os.environ.get("GROUP_TIMEOUT", 300)))
    dist.init_process_group(backend, timeout=timeout, **options)
    scenarios[sys.argv[1]](dist.get_rank())
    if dist.is_initialized():
        dist.destroy_process_group()
