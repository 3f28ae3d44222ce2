"""Starts its own ranks. With an argument, it is one rank of a shell script."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def main(rank):
    dist.init_process_group("gloo", init_method=Path("rendezvous").absolute().as_uri(), rank=rank, world_size=3)
    if rank == 2:
        dist.barrier()  # !
    dist.all_reduce(torch.ones(1))


if __name__ == "__main__":
    if sys.argv[1:]:
        main(int(sys.argv[1]))
    else:
        mp.spawn(main, nprocs=3)
