"""The API beside torch.distributed: api.py SCENARIO..."""

import contextlib
import gc
import os
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import rankwatch


def summed(reduce):
    reduce(tensor := torch.ones(4))
    return tensor[0].item()


def train(group):
    model = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False), process_group=group.native)
    model(torch.full((1, 4), float(group.members[group.rank]))).sum().backward()
    assert model.module.weight.grad.tolist() == [[sum(group.members) / group.size] * 4]


def joins_the_users_world():
    dist.init_process_group("gloo")
    world = rankwatch.init("torch")
    assert (world.rank, world.size) == (dist.get_rank(), 3) and world.native is dist.group.WORLD
    assert summed(world.all_reduce) == summed(dist.all_reduce) == 3
    if world.rank:
        pair = world.subgroup([1, 2], "tp")
        train(pair)
        assert summed(lambda tensor: dist.all_reduce(tensor, group=pair.native)) == 2
    # Its name hashes how many groups a rank has, which ours must not change.
    theirs = dist.new_group([0, 1, 2], use_local_synchronization=True)
    assert summed(lambda tensor: dist.all_reduce(tensor, group=theirs)) == 3
    assert len(dist.distributed_c10d._world.pg_config_info) == 2 + bool(world.rank)  # as the profiler reads it
    with pytest.raises(KeyError), world:
        world.all_reduce(torch.ones(4), async_op=True)
        dist.barrier()
        time.sleep(0.2)
        raise KeyError
    assert summed(dist.all_reduce) == 3
    world = rankwatch.init("torch")
    world.barrier()
    dist.destroy_process_group()
    with pytest.raises(rankwatch.GroupClosed, match=r"Call rankwatch\.init again"):
        world.barrier()


def makes_the_world_itself():
    world = rankwatch.init("torch")
    if world.rank:
        train(world.subgroup([1, 2]))
    assert not dist.is_initialized()
    train(world)
    assert summed(dist.all_reduce) == 3
    world.close()
    assert not dist.is_initialized()
    assert summed(rankwatch.init("torch").all_reduce) == 3


def user_initializes_later():
    world = rankwatch.init("torch")
    pair = world.subgroup([0, 2])
    assert not pair.is_member or summed(pair.all_reduce) == 2
    dist.init_process_group("gloo")
    assert world.native is dist.group.WORLD and summed(world.all_reduce) == 3
    assert not pair.is_member or summed(pair.all_reduce) == 2
    assert summed(world.subgroup([0, 1, 2], "with a rank that is new to the store").all_reduce) == 3
    dist.barrier()
    dist.destroy_process_group()


def barrier_stays_on_gloo_beside_nccl():
    world = rankwatch.init("torch")
    with world.subgroup([0, 1], "with nccl") as group:
        group.native._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
        group.barrier()


def gives_up_on_a_late_rank_and_recovers():
    world = rankwatch.init("torch")
    with world.subgroup([0, 1], abort_on_timeout=True) as group:
        group.barrier()
        group.timeout = 1
        time.sleep(2.5 * world.rank)
        with pytest.raises(rankwatch.CommError):
            group.all_reduce(torch.ones(4))
    assert summed(world.all_reduce) == 2


def closing_spares_the_users_group():
    dist.init_process_group("gloo")
    with rankwatch.init("torch") as world:
        with torch.inference_mode():
            world.reduce_scatter(torch.ones(1), torch.ones(2), async_op=True).wait(timeout=30)
        with pytest.raises(rankwatch.InvalidArgument, match="shares the input's memory"):
            world.all_to_all((whole := torch.ones(6))[:4], whole[2:])
        time.sleep(world.rank)
        with contextlib.suppress(rankwatch.CommTimeout):
            world.all_reduce(torch.ones(4), async_op=True).wait(timeout=0.1)
    assert summed(dist.all_reduce) == 2


def every_op():
    world = rankwatch.init("torch")
    peer, part, whole = 1 - world.rank, torch.ones(3), torch.ones(2, 3)
    world.all_reduce(part, "max")
    world.reduce(part, 1, async_op=True).wait()
    world.broadcast(part, 1)
    world.all_gather(whole, part)
    world.gather(whole, part)
    world.scatter(part, whole)
    world.reduce_scatter(part, whole)
    world.all_to_all(torch.ones(2, 3), whole)
    (world.send if world.rank else world.recv)(part, peer, tag=9)
    world.batch([rankwatch.Send(whole, peer), rankwatch.Recv(torch.ones(6), peer)])
    world.barrier()
    dist.all_reduce(part)
    world.close()


class Memory(TorchDispatchMode):
    """Which memory reaches c10d."""

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.namespace == "c10d":
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.seen = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        return op(*args, **(kwargs or {}))


def tensors_are_neither_copied_nor_kept():
    world = rankwatch.init("torch")
    world.connect()
    for dtype in (torch.float32, torch.complex64):
        part, whole, other = (torch.ones(shape, dtype=dtype) for shape in ((3,), (2, 3), (2, 3)))
        root, peer = world.rank == 0, 1 - world.rank
        for call, arguments, used in (
            (world.all_reduce, [part], [part]),
            (world.broadcast, [part], [part]),
            (world.reduce, [part], [part] if root else None),
            (world.all_gather, [whole, part], [whole, part]),
            (world.gather, [whole, part], [whole, part] if root else [part]),
            (world.scatter, [part, whole], [whole, part] if root else [part]),
            (world.reduce_scatter, [part, whole], [whole, part]),
            (world.all_to_all, [other, whole], [other, whole]),
            (world.send if root else world.recv, [part, peer], [part]),
        ):
            with Memory() as memory:
                call(*arguments)
            assert used is None or memory.seen == {tensor.untyped_storage().data_ptr() for tensor in used}, call
    tensor = torch.ones(1000)
    storage, task = weakref.ref(tensor.untyped_storage()), world.all_reduce(tensor, async_op=True)
    task.wait()
    del tensor
    time.sleep(0.05)  # gloo's own thread lets go a moment after the wait
    gc.collect()
    assert storage() is None and task.poll()


def attaches_late():
    dist.init_process_group("gloo")
    early = dist.new_group([0, 1, 2])
    world = rankwatch.init("torch")
    world.barrier()
    rankwatch.attach("run", on_fault="kill")
    world.barrier()
    for step in range(3):
        with rankwatch.label(step=step):
            if (world.rank, step) != (1, 2):
                dist.all_reduce(torch.ones(4), group=early)  # !
            dist.barrier(early)


def peer_is_lost():
    world = rankwatch.init("torch")
    world.barrier()
    if world.rank == 1:
        os._exit(0)
    with pytest.raises(rankwatch.CommError, match="failed") as caught:
        world.all_reduce(torch.ones(4))
    assert not isinstance(caught.value, rankwatch.CommTimeout)


def exits_with_calls_that_never_end():
    world = rankwatch.init("torch")
    pair = world.subgroup([0, 1])
    for group in (world, pair):
        group.barrier()
    if world.rank == 0:
        pair.recv(torch.ones(1), 1, async_op=True).poll()
        with pytest.raises(rankwatch.CommTimeout):
            world.all_reduce(torch.ones(4), async_op=True).wait(timeout=0.1)
    else:
        with pytest.raises(rankwatch.CommError, match="failed"):  # not before rank 0 has got out
            pair.recv(torch.ones(1), 0, tag=1)


def close_frees_a_thread_that_is_stuck():
    world = rankwatch.init("torch")
    pair = world.subgroup([0, 1])
    pair.barrier()
    if world.rank == 0:
        with ThreadPoolExecutor() as pool:
            stuck = pool.submit(pair.all_reduce, torch.ones(4))
            time.sleep(0.3)
            pair.close()
            assert isinstance(stuck.exception(), rankwatch.CommAborted)
    world.barrier()


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        globals()[scenario]()
        os.write(1, f"done: {scenario}\n".encode())
