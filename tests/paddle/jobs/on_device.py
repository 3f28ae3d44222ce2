"""on_device.py SCENARIO: jobs on NCCL, or on its stand-in. A verdict should lead with a line marked `# !`."""

import os
import sys
import time

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

import rankwatch

if os.environ["GPU"] == "standin":
    from paddle_standin import compute, synchronize
else:
    synchronize = paddle.device.synchronize


def ones(count=4):
    return paddle.ones([count])


def exchange(rank, x, y):
    return dist.batch_isend_irecv([dist.P2POp(dist.irecv, y, 1 - rank), dist.P2POp(dist.isend, x, 1 - rank)])


# Healthy


def every_stream_rule(rank):
    """Rank 0's host is through all of it before rank 1 starts, which it can be only if no call blocks it."""
    x, y, model = ones(), ones(), paddle.DataParallel(paddle.nn.Linear(4, 1))
    loss = model(ones()).sum()
    (dist.send if rank else dist.recv)(x, 1 - rank)
    synchronize()
    time.sleep(2.5 * rank)
    began = time.monotonic()
    for _ in range(20):
        dist.all_reduce(x, dist.ReduceOp.MAX)
        dist.stream.all_reduce(x, dist.ReduceOp.MAX, use_calc_stream=True)
        dist.stream.broadcast(x, 0, sync_op=False).wait()
    for task in exchange(rank, x, y):
        task.wait()
    (dist.isend if rank else dist.irecv)(x, 1 - rank).wait()
    loss.backward()
    paddle.set_device("cpu")
    dist.all_reduce(x, dist.ReduceOp.MAX)
    paddle.set_device("gpu")
    assert time.monotonic() - began < 2
    synchronize()
    dist.barrier()
    time.sleep(0.5)  # for a last poll


def api_stream_rules(rank):
    world, x = rankwatch.init("paddle", timeout=60), ones()
    world.connect("cuda")
    time.sleep(2 * rank)
    world.all_reduce(x)
    task = world.all_reduce(x, async_op=True)
    task.wait()
    if rank == 0:
        assert not task.poll()
        try:
            task.wait(timeout=0.2)
        except rankwatch.CommTimeout:
            os.write(1, b"timed out\n")
    task.wait(timeout=30)
    assert task.poll() and x.tolist() == [4] * 4
    dist.all_reduce(x, group=world.native)
    synchronize()


# Faulty


def tensor_parallel_layer_on_one_rank(rank):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 3, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    layer = fleet.meta_parallel.RowParallelLinear(6, 2, input_is_parallel=True)
    x = ones()
    for step in range(3):
        if rank == 0 or step < 2:
            layer(paddle.ones([1, 2]))  # !
        dist.broadcast(x, 0, layer.model_parallel_group)
    synchronize()


def groups_in_another_order(rank):
    groups, x = [dist.new_group([0, 1, 2]), dist.get_group()], ones()
    for step in range(3):
        for group in groups[::-1] if (rank, step) == (2, 2) else groups:
            dist.all_reduce(x, group=group)  # !
    synchronize()


def groups_in_another_order_through_a_stream_wait(rank):
    groups, x, side = [dist.new_group([0, 1, 2]), dist.get_group()], ones(), paddle.device.Stream()
    for step in range(2):
        first, second = groups[::-1] if (rank, step) == (2, 1) else groups
        with paddle.device.stream_guard(side):
            dist.all_reduce(x, group=first)  # !
        paddle.device.current_stream().wait_stream(side)
        dist.all_reduce(x, group=second)  # !
        synchronize()


def kernel_never_ends(rank):
    x = ones()
    dist.all_reduce(x)
    if rank == 1:
        compute(600)
    dist.all_reduce(x)  # !
    synchronize()


def both_receive_first(rank):
    x = ones()
    dist.recv(x, 1 - rank)  # !
    dist.send(x, 1 - rank)
    synchronize()


def asleep(rank):
    x = ones()
    dist.all_reduce(x)
    if rank == 1:
        time.sleep(600)  # !
    dist.all_reduce(x, sync_op=False).wait()
    synchronize()


if __name__ == "__main__":
    dist.init_parallel_env()
    globals()[sys.argv[1]](dist.get_rank())
