"""The job of train.py on Ray Train, whose workers no command wraps. The argument is a folder that all nodes share.

python examples/train_ray.py /shared/runs/1
"""

import os
import sys

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

import rankwatch


def train(config: dict[str, str]) -> None:
    with rankwatch.attach(config["folder"], on_fault="kill"):
        take_steps()


def take_steps() -> None:
    model = ray.train.torch.prepare_model(torch.nn.Linear(16, 4))
    for step in range(10):
        batch = torch.randn(8, 16)
        if (dist.get_rank(), step) == (1, 5):
            batch[0, 0] = float("nan")  # one bad sample
        loss = model(batch).square().mean()
        if loss.isfinite():
            loss.backward()
        dist.barrier()


if __name__ == "__main__":
    config, workers = {"folder": os.path.abspath(sys.argv[1])}, ray.train.ScalingConfig(num_workers=3)
    ray.train.torch.TorchTrainer(train, train_loop_config=config, scaling_config=workers).fit()
