"""api.py SCENARIO...: the collectives API beside Paddle's own."""

import contextlib
import os
import signal
import sys
import time

import paddle
import paddle.distributed as dist

import rankwatch


def gradient_in_data_parallel(group):
    model = paddle.DataParallel(paddle.nn.Linear(1, 1), group=group.native)
    model(paddle.full([1, 1], 2.0 * dist.get_rank())).sum().backward()
    return model._layers.weight.grad.item()


def joins_the_users_world():
    dist.init_parallel_env()
    with rankwatch.init("paddle") as world:
        world.all_reduce(x := paddle.ones([4]))
        assert world.native is dist.get_group()
    dist.all_reduce(x)
    assert x.tolist() == [world.size**2] * 4


def native_works_in_data_parallel():
    world = rankwatch.init("paddle")
    assert gradient_in_data_parallel(world) == 2
    for _ in range(2):
        with world.subgroup([0, 1, 2], "dp") as group:  # new_group of three fails on gloo
            assert gradient_in_data_parallel(group) == 2
            group.all_reduce(x := paddle.ones([1]))
            dist.all_reduce(x, group=group.native)
            assert x.item() == 9


def steps_round_gloos_traps():
    world = rankwatch.init("paddle")
    world.all_reduce(half := paddle.full([3], 0.25 * (world.rank + 1), "float16"))
    assert half.tolist() == [1.5] * 3
    world.reduce(x := paddle.ones([1000]), root=0)
    assert x.tolist() == [1 if world.rank else 3] * 1000
    if world.rank < 2:
        (world.recv if world.rank else world.send)(x, 1 - world.rank)
    world.all_reduce(x)
    assert x[0] == 7


def comes_after_its_peers_gave_up():
    world = rankwatch.init("paddle")
    group = world.subgroup([0, 1, 2], "impatient")
    group.barrier()
    if world.rank < 2:
        group.all_reduce(paddle.ones([1]), async_op=True)
        time.sleep(0.2)
        group.abort()
    world.barrier()
    if world.rank == 2:
        began = time.monotonic()
        with contextlib.suppress(rankwatch.CommError), group:
            group.all_reduce(paddle.ones([1]))
            raise AssertionError("it had no one to reduce with")
        assert time.monotonic() - began < 10
    world.barrier()


def connects_amid_handled_signals():
    handled = []
    signal.signal(signal.SIGALRM, lambda *_: handled.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    world = rankwatch.init("paddle", timeout=10)
    for number in range(10):
        world.subgroup([0, 1, 2], str(number)).all_reduce(x := paddle.ones([1]))
        assert x.item() == 3
    world.barrier()
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert handled
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())


def outwaits_gloos_timeout():
    world = rankwatch.init("paddle")
    world.barrier()
    time.sleep(31 * world.rank)
    world.all_reduce(x := paddle.ones([1]))
    assert x.item() == 2


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        globals()[scenario]()
        os.write(1, f"done: {scenario}\n".encode())
