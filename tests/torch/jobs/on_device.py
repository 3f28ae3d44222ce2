"""The same scenarios on NCCL and on its stand-in: on_device.py SCENARIO nccl|standin"""

import contextlib
import ctypes
import sys
import time

import standin
import torch
import torch.distributed as dist
from device import REAL, captured, compute, set_up, synchronize
from scenario import play
from torch.nn.parallel import DistributedDataParallel


def connected(*groups):
    """NCCL connects at a group's first call, and only then stops blocking the host."""
    for group in groups:
        dist.all_reduce(torch.ones(1), group=group)
        synchronize()
    return groups


def host_runs_far_ahead(rank):
    connected(None)
    compute(3 * rank)
    for step in range(50):
        dist.all_reduce(torch.ones(4))
        dist.broadcast(torch.ones(2), step % 2, async_op=True).wait()
    synchronize()


def tags_are_ignored(rank):
    if rank == 0:
        dist.send(torch.ones(4), 1, tag=1)
    else:
        time.sleep(2)
        dist.recv(torch.ones(4), 0, tag=2)
    synchronize()


def batch_receives_first(rank):
    connected(None)
    compute(2 * rank)
    ops = [dist.P2POp(dist.irecv, torch.ones(4), 1 - rank), dist.P2POp(dist.isend, torch.ones(4), 1 - rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    synchronize()


def only_one_rank_uses_a_graph(rank):
    connected(None)
    data = torch.ones(4)
    if rank == 0:
        if not REAL:  # torch.cuda.graph drains the device first
            compute(1)
        dist.all_reduce(data)
        with captured() as graph:
            time.sleep(1)
            dist.all_reduce(data)
    else:
        dist.all_reduce(data)
    for _ in range(3):
        graph.replay() if rank == 0 else dist.all_reduce(data)
    dist.broadcast(data, 0)
    synchronize()


def split_after_a_group_of_one(rank):
    dist.new_group([0])
    with contextlib.nullcontext() if REAL else standin.able_to_split():
        group = dist.split_group(split_ranks=[[0, 1]], pg_options=None if REAL else object())
    compute(2 * rank)
    dist.all_reduce(torch.ones(4), group=group)
    if rank == 1:
        synchronize()
        time.sleep(1)
    dist.destroy_process_group(group)
    connected(None)


def one_rank_estimates_a_call(rank):
    connected(None)
    if rank == 0:
        with dist._time_estimator(device=torch.ones(1).device):
            dist.all_reduce(torch.ones(1000))
    connected(None)


def batch_overtakes_a_single_message(rank):
    def exchange(order):
        op = dist.irecv if rank else dist.isend
        for size in order:
            data = torch.ones(size)
            works = [op(data, 1 - rank)] if size == 4 else dist.batch_isend_irecv([dist.P2POp(op, data, 1 - rank)])
            yield from works

    for order in ((4, 8), (8, 4) if rank else (4, 8)):  # the first round connects both communicators
        for work in list(exchange(order)):
            work.wait()
        synchronize()


def _device_faults(rank, seen_by):
    connected(None)
    if rank == 1:
        compute(600)
        standin.device_has_faulted = True
    dist.all_reduce(torch.ones(4))
    if rank == 1:
        seen_by()
    synchronize()


def device_error_is_raised(rank):
    _device_faults(rank, lambda: time.sleep(1) or standin.Event().query())  # !


def device_error_aborts_the_watchdog(rank):
    def abort_from_a_native_thread():
        libc = ctypes.CDLL(None)
        libc.pause(libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None))  # !

    _device_faults(rank, abort_from_a_native_thread)


def extra_call(rank):
    connected(None)
    for step in range(4):
        dist.all_reduce(torch.ones(4))
        if (rank, step) == (1, 2):
            dist.broadcast(torch.ones(4), 0)  # !
    synchronize()


def another_size(rank):
    connected(None)
    dist.all_reduce(torch.ones(5 if rank == 2 else 4))  # !
    synchronize()


def one_replay_fewer(rank):
    connected(None)
    data = torch.ones(4)
    with captured() as graph:
        dist.all_reduce(data)
    for _ in range(2 if rank == 1 else 3):
        graph.replay()  # !
    dist.broadcast(data, 0)
    synchronize()


def one_more_backward(rank):
    connected(None)
    model = DistributedDataParallel(torch.nn.Linear(4, 4), init_sync=False)
    for _ in range(4 if rank == 0 else 3):
        model(torch.ones(2, 4)).sum().backward()  # !
    dist.broadcast(torch.ones(1), 0)
    synchronize()


def groups_in_another_order(rank):
    first, second = connected(dist.new_group(), dist.new_group())
    for group in (second, first) if rank == 2 else (first, second):
        dist.all_reduce(torch.ones(4), group=group)  # !
    synchronize()


def both_receive_first(rank):
    for op in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
        op(torch.ones(4), 1 - rank)
    dist.recv(torch.ones(4), 1 - rank)  # !
    dist.send(torch.ones(4), 1 - rank)
    synchronize()


def asleep(rank):
    connected(None)
    if rank == 1:
        time.sleep(600)  # !
    dist.all_reduce(torch.ones(4))
    synchronize()


def raises(rank):
    connected(None)
    if rank == 1:
        raise ValueError("a corrupt sample")  # !
    dist.all_reduce(torch.ones(4))
    synchronize()


def cut_link(rank):
    connected(None)
    standin.link_is_cut = True
    dist.all_reduce(torch.ones(4))  # !
    synchronize()


if __name__ == "__main__":
    set_up()
    eager = {"device_id": torch.ones(1).device} if REAL and sys.argv[1].startswith("split") else {}
    play(globals(), "nccl" if REAL else standin.NAME, **eager)
