"""Each scenario makes calls on two ranks. The test reads them back from rank 1's journal, by their stacks.

The scenarios that the arguments name run in turn in one world, as starting torch is most of a job's time.
"""

import gc
import inspect
import itertools
import os
import pickle
import signal
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from scenario import allow_fake_calls, play
from torch.nn.parallel import DistributedDataParallel

import rankwatch
from rankwatch.record import attach


def wait_for_a_tick():
    """Return once one has begun and ended."""
    ticks = threading.Semaphore(0)
    attach.recorder.monitor.each_tick(ticks.release)
    for _ in range(2):
        assert ticks.acquire(timeout=60)


def uneven_gather_is_refused():
    try:
        dist.all_gather([torch.ones(3)] * 2, torch.ones(2))
    except RuntimeError as error:
        return "invalid tensor size" in str(error)
    return False


def every_op(rank):
    def pair(size):
        return [torch.ones(size), torch.ones(size)]

    dist.all_reduce(torch.ones(2, 3), dist.ReduceOp.MAX)
    dist.all_reduce_coalesced(pair(2))
    dist.reduce(torch.ones(3, dtype=torch.int64), 1, dist.ReduceOp.PRODUCT)
    dist.broadcast(torch.ones(4, dtype=torch.bfloat16), 1)
    dist.all_gather(pair(3), torch.ones(3))
    dist.all_gather_into_tensor(torch.ones(6), torch.ones(3))
    dist.gather(torch.ones(5), pair(5) if rank == 0 else None, 0)
    dist.scatter(torch.ones(5), pair(5) if rank == 0 else None, 0)
    dist.reduce_scatter(torch.ones(4), pair(4))
    dist.reduce_scatter_tensor(torch.ones(4), torch.ones(8))
    dist.all_to_all_single(torch.ones(2 + 2 * rank, 2), torch.ones(3, 2), [1 + rank] * 2, [1, 2])
    dist.barrier()
    dist.monitored_barrier()
    if rank == 0:
        dist.recv(torch.ones(7), 1, tag=9)
        dist.send(torch.ones(8), 1)
    else:
        dist.send(torch.ones(7), 0, tag=9)
        dist.recv(torch.ones(8))
    batch = [dist.P2POp(op, torch.ones(9), 1 - rank) for op in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    alone = dist.new_group([1])
    if rank == 1:
        dist.broadcast(torch.ones(1), 1, group=alone)
        dist.destroy_process_group(alone)


def ddp(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    model(torch.ones(4)).sum().backward()
    wait_for_a_tick()  # DDP's constructor waits in C++, so only the monitor's next poll sees those calls end


def fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    fully_shard(torch.nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (2,)))(torch.ones(4)).sum().backward()


def dtensor(rank):
    from torch.distributed.tensor import DTensor, Shard

    DTensor.from_local(torch.ones(3), dist.init_device_mesh("cpu", (2,)), [Shard(0)]).full_tensor()


def compiled(rank):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        dist.all_reduce(x)
        return functional.all_reduce(x, "max", dist.group.WORLD) + 1

    for _ in range(2):
        assert step(torch.ones(5)).tolist() == [3] * 5


def nothing_is_sent(rank):
    from torch._subclasses import FakeTensorMode

    allow_fake_calls()
    dist.all_reduce(torch.ones(1, device="meta"))
    with FakeTensorMode():
        dist.all_reduce(torch.ones(1))


def forked_child(rank):
    """The child calls after its parent, so that a record of it would take the place of the parent's.

    gloo refuses its call. Any other takes the lock of gloo's queue, which a thread may have held at the fork.
    """
    read_end, write_end = os.pipe()
    if (child := os.fork()) == 0:
        os.read(read_end, 1)
        os._exit(5 if uneven_gather_is_refused() else 1)
    dist.barrier()
    os.write(write_end, b".")
    assert os.waitpid(child, 0)[1] == 5 << 8


def tensors_are_freed(rank):
    for call in (dist.all_reduce, lambda tensor: dist.all_reduce(tensor, async_op=True).wait()):
        tensor = torch.ones(1000)
        storage = weakref.ref(tensor.untyped_storage())
        call(tensor)
        del tensor
        time.sleep(0.05)  # gloo's own thread lets go a moment after the wait
        gc.collect()
        assert storage() is None


def unwaited_tensors_are_freed(rank):
    tensor = torch.ones(1000)
    storage = weakref.ref(tensor.untyped_storage())
    dist.all_reduce(tensor, async_op=True)
    del tensor
    dist.all_reduce(torch.ones(1))
    deadline = time.monotonic() + 20
    while storage() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def tensors_are_freed_once_recording_stops(rank):
    tensor = torch.ones(1000)
    storage = weakref.ref(tensor.untyped_storage())
    dist.all_reduce(tensor, async_op=True)
    del tensor
    attach.recorder.guard.give_up()
    dist.barrier()
    deadline = time.monotonic() + 20
    while storage() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def many_in_flight_on_two_threads(rank):
    """More calls than the compiled kernel follows at once, more sizes than it remembers, and across its ticks."""
    group = dist.new_group()
    works = [dist.all_reduce(torch.ones(size + 1), group=group, async_op=True) for size in range(1300)]
    halves = [threading.Thread(target=lambda half=half: [w.wait() for w in works[half::2]]) for half in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in halves:
            step(thread)


def held_work_keeps_its_references(rank):
    """The recorder's ticks look at a call that stays open."""
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.wait(["counted"])
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if rank == 0:
        wait_for_a_tick()  # the Python recorder holds it until the second
        wait_for_a_tick()
        references = sys.getrefcount(work)
        wait_for_a_tick()
        assert sys.getrefcount(work) == references
        store.set("counted", "")
    work.wait()


def refused(rank):
    assert uneven_gather_is_refused()
    dist.barrier()


def circumstances(rank):
    class Mine(torch.Tensor):
        pass

    dist.barrier()
    with rankwatch.label(step=3):
        dist.barrier()
    try:
        raise KeyError
    except KeyError:
        dist.barrier()
    dist.all_reduce(torch.ones(5).as_subclass(Mine))


def no_python_runs(rank):
    """Only the first call of a kind, from a line, asks Python what it means."""
    touched, tensor = set(), torch.ones(1)
    for step in range(50):
        sys.setprofile(lambda frame, *_, step=step: "rankwatch" in frame.f_globals["__name__"] and touched.add(step))
        dist.all_reduce(tensor)
        dist.all_reduce(tensor, async_op=True).wait()
        sys.setprofile(None)
    assert touched == {0}, touched


def alarms_are_raised(rank):
    """Each new size sends the compiled kernel to Python, where a handler can run."""

    def ring(*_):
        rung.append(True)
        raise kind

    alone, _ = dist.new_subgroups(1)
    sizes = itertools.count(1)
    signal.signal(signal.SIGALRM, ring)
    for kind in [TimeoutError, KeyboardInterrupt] * 50:
        rung = []
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            while not rung:
                dist.all_reduce(torch.ones(next(sizes)), group=alone)
        except kind:
            continue
        raise AssertionError(f"{kind} was lost")


def wrapped_names_behave(rank):
    class Mine(dist.Work):
        pass

    for function in (dist.init_process_group, dist.destroy_process_group, os.kill):
        assert pickle.loads(pickle.dumps(function)) is function
    work = dist.all_reduce(torch.ones(1), async_op=True)
    assert work.wait() and work.is_completed() and work.get_future().wait()[0].item() == 2
    assert not Mine().is_completed()
    assert list(inspect.signature(torch.cuda.Event.record).parameters) == ["self", "stream"]


def in_turn(rank):
    for name in sys.argv[1:]:
        globals()[name](rank)


if __name__ == "__main__":
    play({sys.argv[1]: in_turn})
