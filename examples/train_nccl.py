"""A DDP job on GPUs with a common bug: only the rank that logs the loss takes part in averaging it.

rankwatch run -- torchrun --nproc-per-node 3 examples/train_nccl.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def take_gpu() -> torch.device:
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        # NCCL refuses two ranks of one host on one GPU, so each rank passes for a host.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_NET="Socket")
    torch.cuda.set_device(rank % gpus)
    return torch.device("cuda", rank % gpus)


def train(model: torch.nn.Module, device: torch.device) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):
        loss = model(torch.randn(8, 16, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        if dist.get_rank() == 0:
            print(f"step {step}", flush=True)
            if step == 5:
                dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
                print(f"loss {mean.item():.3f}", flush=True)


if __name__ == "__main__":
    device = take_gpu()
    dist.init_process_group("nccl", device_id=device)
    train(DistributedDataParallel(torch.nn.Linear(16, 4, device=device)), device)
    dist.destroy_process_group()
