"""healthy.py SCENARIO: unmodified jobs with no fault."""

import contextlib
import hashlib
import os
import sys

import paddle
import paddle.distributed as dist


class Branches(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right, self.last = (paddle.nn.Linear(n, n + 1) for n in (4, 5, 5, 6))

    def forward(self, x, left=True):
        return self.last((self.left if left else self.right)(self.first(x)))


def in_small_buckets(**options):
    return paddle.DataParallel(Branches(), comm_buffer_size=1e-4, last_comm_buffer_size=1e-4, **options)


def trains(rank):
    """With accumulation under no_sync, and parameters whose use depends on the rank and the step."""
    paddle.seed(rank)
    model = in_small_buckets(find_unused_parameters=True)
    optimizer, losses = paddle.optimizer.Adam(0.01, parameters=model.parameters()), []
    for step in range(12):
        with model.no_sync() if step % 3 == 0 else contextlib.nullcontext():
            loss = model(paddle.randn([8, 4]), (rank + step) % 4 > 0).square().mean()
            loss.backward()
        losses.append(loss.item().hex())
        if step % 3:
            optimizer.step()
            optimizer.clear_grad()
        with paddle.no_grad():
            model(paddle.randn([1, 4]))
    weights = hashlib.sha256(b"".join(weight.numpy().tobytes() for weight in model.parameters())).hexdigest()
    os.write(1, f"result {rank} {losses} {weights}\n".encode())


def stands_in_for_backward(rank):
    """Rank 1 makes by hand the calls that rank 0's reducer makes. Both gloo and the journals must pair them."""
    for finds_unused in (False, True):
        model = in_small_buckets(find_unused_parameters=finds_unused)
        sizes = [sum(int(model.parameters()[i].size) for i in bucket) for bucket in model.group_indices[::-1]]
        for step in range(3):
            if rank == 0:
                model.first_hook = model._layers.first.weight.register_hook(lambda _: dist.barrier())
                model(paddle.ones([1, 4]), left=not (finds_unused and step)).sum().backward()
                model.first_hook.remove()
            else:
                for size in sizes[:-1]:
                    dist.all_reduce(paddle.zeros([size]))
                dist.barrier()
                dist.all_reduce(paddle.zeros(sizes[-1:]))
                if finds_unused:
                    dist.all_reduce(paddle.zeros([8], "int32"))


def every_op(rank):
    pair, x, peer = dist.new_group([0, 1]), paddle.ones([2, 3]), 1 - rank
    dist.all_reduce(x, dist.ReduceOp.MAX, pair)
    dist.stream.all_reduce(x, sync_op=False).wait()
    dist.reduce(x, 1, dist.ReduceOp.PROD)
    dist.broadcast(x.astype("int64"), 1)
    dist.all_gather([], x)
    dist.stream.all_gather(paddle.empty([4, 3]), x)
    dist.gather(x, [], 0)
    dist.scatter(x, [x, x], 0)
    (dist.send if rank else dist.recv)(x, peer)
    (dist.irecv if rank else dist.isend)(x, peer).wait()
    dist.broadcast_object_list([None], 0)
    pair.process_group.allreduce(tensor=x)
    paddle._C_ops.all_reduce_(x, pair.id, dist.ReduceOp.MIN)
    dist.barrier()
    dist.destroy_process_group()


def refused_calls(rank):
    x = paddle.ones([2, 3])
    for call in (
        lambda: dist.alltoall([], [x, x]),
        lambda: dist.stream.all_reduce(x, use_calc_stream=True),
        lambda: dist.get_group().process_group.broadcast("x", 0),
    ):
        if rank == 1:
            try:
                call()
            except Exception as error:
                os.write(1, f"refused {type(error).__name__}\n".encode())
        dist.all_reduce(x)


def compiled(rank):
    def step(x):
        y = layer(x) * 2
        dist.all_reduce(y)
        return (y + 1).sum()

    layer = paddle.nn.Linear(4, 4, weight_attr=paddle.nn.initializer.Constant(1.0))
    totals = [(paddle.jit.to_static(step) if rank else step)(paddle.ones([2, 4])).item() for _ in range(3)]
    dist.barrier()
    assert totals == [136] * 3, totals


def reduces_float16(_rank):
    for _ in range(3):
        dist.all_reduce(paddle.ones([4], "float16"))


if __name__ == "__main__":
    dist.init_parallel_env()
    globals()[sys.argv[1]](dist.get_rank())
