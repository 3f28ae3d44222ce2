"""fork_launcher.py RANKS SCRIPT [ARGUMENT...]: a launcher with torchrun's variables, that forks its ranks."""

import os
import runpy
import sys

import torch.distributed as dist
import torch.multiprocessing as mp


def rank_main(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    sys.argv = sys.argv[2:]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    port = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False).port
    os.environ.update(WORLD_SIZE=sys.argv[1], MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    mp.start_processes(rank_main, nprocs=int(sys.argv[1]), start_method="fork")
