"""What a job needs to run on GPUs, real or simulated, however few there are."""

import contextlib
import os

import torch
import torch.distributed as dist

# NCCL refuses two ranks of one host on one GPU. With these and an NCCL_HOSTID of its own, each rank passes for a host.
SHARED_GPU = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo"}


def set_up():
    """Give this rank a GPU, and make that the default device."""
    rank = int(os.environ["RANK"])
    if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        os.environ.update(SHARED_GPU, NCCL_HOSTID=f"rank-{rank}")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_default_device("cuda")


def compute(seconds):
    """Keep the current stream busy for about so long."""
    torch.cuda._sleep(int(seconds * 1.5e9))


def synchronize():
    """Wait for the current stream, as `.item()` does, and not for the whole device."""
    torch.cuda.current_stream().synchronize()


def reduce(group=None):
    dist.all_reduce(torch.ones(4), group=group)


def connected(*groups):
    """NCCL connects at a group's first call, and only then stops blocking the host."""
    for group in groups:
        reduce(group)
        synchronize()
    return groups


@contextlib.contextmanager
def captured():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        yield graph
