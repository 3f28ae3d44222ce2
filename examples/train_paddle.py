"""A DataParallel job with a common bug: a rank whose loss is not finite leaves the step out, and the others do not.

rankwatch run -- python -m paddle.distributed.launch --nproc_per_node 3 examples/train_paddle.py
"""

import paddle
import paddle.distributed as dist


def load_batch(step: int) -> paddle.Tensor:
    batch = paddle.randn([8, 16])
    if (dist.get_rank(), step) == (1, 5):
        batch[0, 0] = float("nan")  # one bad sample
    return batch


def train(model: paddle.nn.Layer) -> None:
    optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
    for step in range(10):
        loss = model(load_batch(step)).square().mean()
        if loss.isfinite():
            loss.backward()
            optimizer.step()
        optimizer.clear_grad()
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    dist.init_parallel_env()
    train(paddle.DataParallel(paddle.nn.Linear(16, 4)))
