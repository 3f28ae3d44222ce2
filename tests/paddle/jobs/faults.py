"""faults.py SCENARIO [spawn]: unmodified jobs with a fault. A verdict should lead with a line marked `# !`."""

import ctypes
import os
import signal
import sys
import time

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet


def warm_up():
    for _ in range(2):
        dist.all_reduce(paddle.ones([4]))


def no_sync_on_one_rank(rank):
    model = paddle.DataParallel(paddle.nn.Linear(4, 1))
    for step in range(4):
        model.grad_need_sync = (rank, step) != (2, 2)
        model(paddle.ones([2, 4])).sum().backward()  # !
        dist.all_reduce(paddle.ones([1]))


def another_root(rank):
    warm_up()
    dist.broadcast(paddle.ones([4]), src=1 if rank == 2 else 0)  # !
    time.sleep(600)


def gathers_objects_on_one_rank(rank):
    warm_up()
    if rank == 0:
        dist.all_gather_object([], {"loss": 1.0})  # !
    dist.barrier()


def groups_in_another_order(rank):
    groups = [dist.new_group([0, 1]), dist.get_group()]
    for step in range(3):
        for group in groups[::-1] if (rank, step) == (1, 2) else groups:
            dist.all_reduce(paddle.ones([4]), group=group)  # !


def only_members_make_a_group(rank):
    if rank < 2:
        dist.new_group([0, 1])  # !
    dist.new_group([1, 2])  # !
    dist.barrier()


def raises(rank):
    warm_up()
    if rank == 1:
        raise ValueError("a bad batch")  # !
    warm_up()


def crashes(rank):
    warm_up()
    if rank == 1:
        ctypes.string_at(0)  # !
    warm_up()


def killed_while_training(rank):
    model = paddle.DataParallel(paddle.nn.Linear(4, 1))
    for step in range(3):
        if (rank, step) == (2, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        model(paddle.ones([2, 4])).sum().backward()  # !


def destroys_early(rank):
    for step in range(5):
        if (rank, step) == (2, 3):
            break
        dist.all_reduce(paddle.ones([4]))  # !
    dist.destroy_process_group()


class Samples(paddle.io.Dataset):
    def __init__(self, stuck_at):
        self.stuck_at = stuck_at

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == self.stuck_at:
            time.sleep(600)  # !
        return float(index)


def loader_worker_is_stuck(rank, workers=1):
    for batch in paddle.io.DataLoader(Samples(6 if rank == 1 else None), num_workers=workers):
        dist.all_reduce(batch)


def loader_thread_is_stuck(rank):
    loader_worker_is_stuck(rank, workers=0)


def fleet_rank_runs_short(rank):
    fleet.init(is_collective=True)
    model = paddle.nn.Linear(4, 1)
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.1, parameters=model.parameters()))
    model = fleet.distributed_model(model)
    for _ in range(4 - rank):
        model(paddle.ones([2, 4])).sum().backward()  # !
        optimizer.step()
    dist.barrier()


def message_puts_gloo_out_of_step(rank):
    if rank < 2:
        (dist.recv if rank else dist.send)(paddle.ones([4]), 1 - rank)
    dist.all_reduce(paddle.ones([4]))  # !


def main(scenario):
    if scenario == "sleeps_before_it_joins" and dist.get_rank() == 1:
        time.sleep(600)  # !
    dist.init_parallel_env()
    globals()[scenario](dist.get_rank())


if __name__ == "__main__":
    if sys.argv[2:] == ["spawn"]:
        dist.spawn(main, args=(sys.argv[1],), nprocs=3, backend="gloo")
    else:
        main(sys.argv[1])
