"""Jobs on NCCL that are healthy or have one fault: on_device.py SCENARIO"""

import ctypes
import sys
import time

import torch
import torch.distributed as dist
from device import captured, compute, connected, reduce, set_up, synchronize
from scenario import play
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def host_runs_far_ahead(rank):
    compute(2 * rank)
    for step in range(50):
        reduce()
        dist.broadcast(torch.ones(2), step % 2, async_op=True).wait()


def tags_are_ignored(rank):
    if rank == 0:
        dist.send(torch.ones(4), 1, tag=1)
    else:
        time.sleep(1)
        dist.recv(torch.ones(4), 0, tag=2)


def batch_receives_first(rank):
    compute(rank)
    ops = [dist.P2POp(dist.irecv, torch.ones(4), 1 - rank), dist.P2POp(dist.isend, torch.ones(4), 1 - rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


def each_replay_counts_once(rank):
    """A call that was counted at its capture, or at one replay only, would be numbered differently on the two ranks."""
    data = torch.ones(4)
    graphs = []
    for _ in range(rank + 1):
        with captured() as graph:
            time.sleep(0.3)
            dist.all_reduce(data)
        graphs.append(graph)
    for step in range(3):
        graphs[step % len(graphs)].replay()
    dist.broadcast(data, 0)


def one_rank_estimates_a_call(rank):
    if rank == 0 and dist.get_backend() == "nccl" and isinstance(dist.group.WORLD._get_backend(DEVICE), LEGACY):
        with dist._time_estimator(device=DEVICE):
            dist.all_reduce(torch.ones(1000))


def groups_in_another_order_on_two_streams(rank):
    groups, streams = connected(dist.new_group(), dist.new_group()), [torch.cuda.Stream(), torch.cuda.Stream()]
    for place in (rank, 1 - rank):
        with torch.cuda.stream(streams[place]):
            reduce(groups[place])
        time.sleep(1 - rank)
    torch.cuda.synchronize()


def batch_overtakes_a_single_message(rank):
    def exchange(order):
        op = dist.irecv if rank else dist.isend
        for size in order:
            data = torch.ones(size)
            works = [op(data, 1 - rank)] if size == 4 else dist.batch_isend_irecv([dist.P2POp(op, data, 1 - rank)])
            yield from works

    if isinstance(dist.group.WORLD._get_backend(DEVICE), LEGACY):  # nccl2 has one communicator for both
        for order in ((4, 8), (8, 4) if rank else (4, 8)):  # the first round connects both communicators
            for work in list(exchange(order)):
                work.wait()
            synchronize()


def healthy(rank):
    for part in (
        host_runs_far_ahead,
        tags_are_ignored,
        batch_receives_first,
        each_replay_counts_once,
        groups_in_another_order_on_two_streams,
        batch_overtakes_a_single_message,
        waits_that_do_not_exist,
        connected_by_hand,
        one_rank_estimates_a_call,  # last, as torch 2.8 can make no communicator after it
    ):
        connected(None)
        part(rank)
    connected(None)


def waits_that_do_not_exist(rank):
    """Rank 0 starts three calls, which need rank 1's later ones. Its next call must not seem to be behind any."""
    first, second, last = connected(dist.new_group(), dist.new_group(), dist.new_group())
    data, futures, streams = torch.ones(4), [], [torch.cuda.Stream() for _ in range(3)]
    op = dist.send if rank else dist.recv
    with_pairs = last if isinstance(last._get_backend(DEVICE), LEGACY) else None
    op(data, 1 - rank, with_pairs)
    synchronize()
    with captured() as graph:
        op(data, 1 - rank, with_pairs)
    for _ in range(130):  # past the calls that are timed
        reduce(first)
    synchronize()
    if rank == 0:
        result = torch.ones(4, requires_grad=True) * 2
        result.register_hook(lambda _: futures.append(dist.all_reduce(data, group=first, async_op=True).get_future()))
        result.sum().backward()
        with torch.cuda.stream(streams[0]):
            graph.replay()
        with torch.cuda.stream(streams[1]):
            reduce(second)
        streams[2].wait_stream(streams[1])
        torch.cuda.Event().wait()  # never recorded, and at the address of the event that was just freed
        compute(3)
        reduce(last)
    else:
        reduce(last)
        reduce(first)
        graph.replay()
        reduce(second)
    torch.cuda.synchronize()


def connected_by_hand(rank):
    group = dist.new_group()
    if isinstance(backend := group._get_backend(DEVICE), LEGACY) and torch.__version__ >= "2.9":
        backend.eager_connect_single_device(DEVICE)
        if rank == 0:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.ones(4), 1, group)])[0].wait()
        else:
            dist.send(torch.ones(4), 0, group)
        synchronize()
        dist.destroy_process_group(group)


def eager_split_after_a_group_of_one(rank):
    dist.new_group([0])
    group = dist.split_group(split_ranks=[[0, 1]])
    compute(rank)
    reduce(group)
    if rank == 1:
        synchronize()
        time.sleep(1)
    dist.destroy_process_group(group)
    connected(None)


def slow_device(rank):
    connected(None)
    for _ in range(60):
        compute(0.06 if rank == 1 else 0.005)
        reduce()
    synchronize()


def extra_call(rank):
    connected(None)
    for step in range(4):
        reduce()
        if (rank, step) == (1, 2):
            dist.broadcast(torch.ones(4), 0)  # !
    synchronize()


def another_size(rank):
    connected(None)
    dist.all_reduce(torch.ones(5 if rank == 2 else 4))  # !
    synchronize()


def another_device(rank):
    for device in ("cpu", "cuda", "cpu" if rank == 2 else "cuda"):
        dist.all_reduce(torch.ones(4, device=device))  # !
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


def groups_in_another_order_through_a_stream_wait(rank):
    groups, side = connected(dist.new_group(), dist.new_group()), torch.cuda.Stream()
    first, second = groups[::-1] if rank == 2 else groups
    with torch.cuda.stream(side):
        dist.all_reduce(torch.ones(4), group=first)  # !
    torch.cuda.current_stream().wait_stream(side)
    dist.all_reduce(torch.ones(4), group=second, async_op=True)  # !
    torch.cuda.synchronize()


def groups_in_another_order_at_first_use(rank):
    first, second = dist.new_group(), dist.new_group()
    for group in (second, first) if rank == 2 else (first, second):
        dist.all_reduce(torch.ones(4), group=group, async_op=True)  # !
    torch.cuda.synchronize()


def graphs_in_another_order(rank):
    graphs, data = [], torch.ones(4)
    for group in connected(dist.new_group(), dist.new_group()):
        with captured() as graph:
            dist.all_reduce(data, group=group)
        graphs.append(graph)
    for graph in graphs[::-1] if rank == 2 else graphs:
        graph.replay()  # !
    synchronize()


def _call_on_the_other_side_of_a_step(rank, model):
    (group,) = connected(dist.new_group())
    for step in range(4):
        loss = model(torch.ones(2, 4)).sum()
        if (rank, step) == (2, 3):
            dist.all_reduce(torch.ones(4), group=group)  # !
        loss.backward()
        if (rank, step) != (2, 3):
            reduce(group)
        synchronize()


def call_before_the_backward_of_ddp(rank):
    _call_on_the_other_side_of_a_step(rank, DistributedDataParallel(torch.nn.Linear(4, 4), init_sync=False))


def call_before_the_backward_of_ddp_with_a_hook(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 4), init_sync=False)
    model.register_comm_hook(None, allreduce_hook)
    _call_on_the_other_side_of_a_step(rank, model)


def call_before_the_backward_of_fsdp(rank):
    _call_on_the_other_side_of_a_step(rank, fully_shard(torch.nn.Linear(4, 6)))


def both_receive_first(rank):
    for op in (dist.send, dist.recv) if rank else (dist.recv, dist.send):
        op(torch.ones(4), 1 - rank)
    dist.recv(torch.ones(4), 1 - rank)  # !
    dist.send(torch.ones(4), 1 - rank)
    synchronize()


def batch_to_a_new_and_wrong_peer(rank):
    connected(None)
    for step in range(2):
        peers = {dist.isend: (rank + 1 + ((rank, step) == (1, 1))) % 3, dist.irecv: (rank - 1) % 3}
        works = dist.batch_isend_irecv([dist.P2POp(op, torch.ones(4), peer) for op, peer in peers.items()])  # !
        for work in works:
            work.wait()
        synchronize()


def asleep_before_a_wait(rank):
    connected(None)
    if rank == 1:
        time.sleep(600)  # !
    dist.all_reduce(torch.ones(4), async_op=True).wait()
    synchronize()


def asleep_while_its_peers_hold_the_gil(rank):
    connected(None)
    if rank == 1:
        time.sleep(600)  # !
    reduce()
    ctypes.PyDLL(None).sleep(600)


def asleep_in_a_capture(rank):
    connected(None)
    data = torch.ones(4)
    with captured() as graph:
        dist.all_reduce(data)
        if rank == 1:
            time.sleep(600)  # !
    graph.replay()
    synchronize()


def kernel_never_ends(rank):
    connected(None)
    if rank == 1:
        compute(600)
    dist.all_reduce(torch.ones(4))  # !
    synchronize()


def raises(rank):
    connected(None)
    if rank == 1:
        raise ValueError("a corrupt sample")  # !
    reduce()
    synchronize()


def _device_faults(rank):
    connected(None)
    if rank == 1:
        compute(0.2)
        torch._assert_async(torch.zeros(1, dtype=torch.bool))


def device_error_is_raised(rank):
    _device_faults(rank)
    dist.all_reduce(torch.ones(4))  # !
    torch.ones(1).item()  # !


def device_error_ends_the_watchdog(rank):
    _device_faults(rank)
    dist.all_reduce(torch.ones(4), async_op=True)  # !
    time.sleep(600) if rank == 1 else torch.cuda.synchronize()  # !


def nccl_is_out_of_memory(rank):
    connected(None)
    if rank == 1:
        ctypes.CDLL(None).simgpu_nccl_out_of_memory()
    dist.all_reduce(torch.ones(4))  # !
    synchronize()


def cut_link(rank):
    connected(None)
    ctypes.CDLL(None).simgpu_cut_links()
    dist.all_reduce(torch.ones(4))  # !
    synchronize()


if __name__ == "__main__":
    set_up()
    DEVICE = torch.ones(1).device
    LEGACY = dist.ProcessGroupNCCL if dist.ProcessGroupNCCL.__name__ == "ProcessGroupNCCL" else ()  # 2.16 has an alias
    backend = "cpu:gloo,cuda:nccl" if sys.argv[1] == "another_device" else "nccl"
    play(globals(), backend, **({"device_id": DEVICE} if sys.argv[1].startswith("eager") else {}))
