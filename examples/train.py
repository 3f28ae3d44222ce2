"""A DDP job with a common bug: a rank whose loss is not finite leaves the step out, and the others do not.

rankwatch run -- torchrun --nproc-per-node 3 examples/train.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def load_batch(step: int) -> torch.Tensor:
    batch = torch.randn(8, 16)
    if (dist.get_rank(), step) == (1, 5):
        batch[0, 0] = float("nan")  # one bad sample
    return batch


def train(model: torch.nn.Module) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(10):
        loss = model(load_batch(step)).square().mean()
        if loss.isfinite():
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(DistributedDataParallel(torch.nn.Linear(16, 4)))
    dist.destroy_process_group()
