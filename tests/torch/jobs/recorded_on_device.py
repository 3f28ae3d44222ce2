"""What recording on NCCL must write, and must not do to a job: recorded_on_device.py SCENARIO"""

import ctypes
import gc
import os
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
from device import captured, compute, connected, reduce, set_up, synchronize
from scenario import play
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def waits_between_streams(rank):
    """Each call has a size of its own, by which the test knows it."""
    one, other = connected(dist.new_group(), dist.new_group())
    side = torch.cuda.Stream()
    dist.all_reduce(torch.ones(11), group=one)
    work = dist.all_reduce(torch.ones(12), group=other, async_op=True)
    with torch.cuda.stream(side):
        dist.all_reduce(torch.ones(13))
        work.wait()
        dist.all_reduce(torch.ones(14), group=one)
    torch.cuda.current_stream().wait_stream(side)
    ops = [
        dist.P2POp(op, torch.ones(size), 1 - rank) for op, size in ((dist.isend, 15 + rank), (dist.irecv, 16 - rank))
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    data = [torch.ones(17), torch.ones(18)]
    synchronize()
    with captured() as graph:
        for tensor in data:
            dist.all_reduce(tensor, group=other)
    graph.replay()
    synchronize()
    time.sleep(1.5)  # nccl2's watchdog reports the end of a batch once a second


def no_python_runs(rank):
    """DDP makes its buckets anew in the second step."""
    touched, tensor = set(), torch.ones(4)
    models = [DistributedDataParallel(torch.nn.Linear(4, 4), init_sync=False), fully_shard(torch.nn.Linear(4, 4))]
    connected(None)
    with captured() as graph:
        dist.all_reduce(tensor)

    def profile(frame, *_):
        if step >= 3 and frame.f_globals["__name__"].startswith("rankwatch"):
            touched.add(frame.f_code.co_name)

    def watch_thread(gradient):
        sys.setprofile(profile)

    for step in range(8):  # noqa: B007
        sys.setprofile(profile)
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
        for work in dist.batch_isend_irecv([dist.P2POp(op, tensor, 1 - rank) for op in (dist.isend, dist.irecv)]):
            work.wait()
        graph.replay()
        for model in models:
            loss = model(torch.ones(2, 4)).sum()
            loss.register_hook(watch_thread)  # autograd's own
            loss.backward()
        sys.setprofile(None)
    synchronize()
    assert not touched, touched


def tensors_are_freed(rank):
    connected(None)
    before = torch.cuda.memory_allocated()
    compute(1)
    for call in (dist.all_reduce, lambda tensor: dist.all_reduce(tensor, async_op=True).wait()):
        call(torch.ones(1 << 18))
    assert torch.cuda.memory_allocated() == before
    synchronize()


def capture_while_calls_are_polled(rank):
    """A query of an event from any thread would break a capture in its default mode."""
    connected(None)
    with torch.cuda.stream(torch.cuda.Stream()):
        compute(1)
        reduce()
    graph, data = torch.cuda.CUDAGraph(), torch.ones(4)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        data.fill_(2)
        time.sleep(0.5)
        graph.capture_end()
    graph.replay()
    torch.cuda.synchronize()


def call_from_a_thread_that_has_set_no_device(rank):
    data = torch.ones(4)
    thread = threading.Thread(target=lambda: dist.all_reduce(data, async_op=True))
    thread.start()
    thread.join()
    torch.cuda.synchronize()


def child_is_forked(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    gc.collect()
    gc.disable()  # whatever a step leaves in a reference cycle is the child's to collect
    for _ in range(4):
        model(torch.ones(4)).sum().backward()
        synchronize()
    time.sleep(0.5)  # until NCCL's watchdog and the recorder have let go of them
    dist.all_reduce(torch.ones(4))
    work = dist.all_reduce(torch.ones(4), async_op=True)
    if not (child := os.fork()):
        gc.collect()
        time.sleep(0.3)
        os._exit(0)
    work.wait()
    gc.enable()
    assert os.waitpid(child, 0)[1] == 0
    data = torch.utils.data.TensorDataset(torch.ones(4, 2, device="cpu"))
    with torch.device("cpu"):
        assert len(list(torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork"))) == 4


def event_is_not_referred_to(rank):
    """On torch 2.11 a weak reference outlives its event, and points to freed memory."""
    event = torch.cuda.current_stream().record_event()
    event.wait()
    assert not weakref.getweakrefcount(event)


def harmless(rank):
    for part in (
        tensors_are_freed,
        event_is_not_referred_to,
        capture_while_calls_are_polled,
        call_from_a_thread_that_has_set_no_device,
        child_is_forked,
    ):
        part(rank)
    connected(None)
    print("done")


def cuda_fails_for_the_recorder(rank):
    connected(None)
    if rank == 1:
        assert ctypes.CDLL(None).simgpu_fail(sys.argv[2].encode(), 999, 1) == 0
    for _ in range(5):
        compute(0.1)
        reduce()
        dist.all_reduce(torch.ones(4), async_op=True).wait()
        synchronize()
    time.sleep(1)
    print("done")


if __name__ == "__main__":
    set_up()
    play(globals(), "nccl")
