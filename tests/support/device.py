"""A GPU or its stand-in, as a job's second argument says: nccl or standin."""

import contextlib
import os
import sys

import standin
import torch

REAL = sys.argv[2] == "nccl"
synchronize = torch.cuda.synchronize if REAL else standin.synchronize


def compute(seconds):
    if REAL:
        torch.cuda._sleep(int(seconds * 1.5e9))
    else:
        standin.compute(seconds)


@contextlib.contextmanager
def captured():
    graph = torch.cuda.CUDAGraph()
    if REAL:
        with torch.cuda.graph(graph):
            yield graph
    else:
        graph.capture_begin()
        yield graph
        graph.capture_end()


def set_up():
    if REAL:
        rank = int(os.environ["RANK"])
        if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
            # NCCL refuses two ranks of one host on one GPU.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.set_default_device("cuda")
    else:
        standin.install()
