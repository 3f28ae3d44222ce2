"""A stand-in for NCCL and CUDA that runs on a CPU. It moves no data, and is asynchronous in the same ways.

- A call returns at once, and a thread runs it later, in the order of its stream and its communicator.
- A synchronous collective returns no Work. `wait()` orders streams and does not block; futures complete at once.
- A call ends when every member has started the same one, and otherwise never. Tags are ignored.
- A batch is launched by `_end_coalescing`. Backward runs on a thread with no Python frames.
- A captured call runs at each replay, and querying an event during a capture breaks the capture.
"""

import _thread
import contextlib
import functools
import queue
import threading
import time
import warnings
from collections import Counter

import torch
import torch.distributed as dist

NAME = "slownccl"
link_is_cut = False

_counts = Counter()
_communicators = {}
_launches = {}
_batches = {}
_captures = []


class Stream:
    def __init__(self):
        self.cuda_stream = id(self)
        self._queue = queue.SimpleQueue()
        _thread.start_new_thread(self._run, ())

    def _run(self):
        while True:
            self._queue.get()()

    def enqueue(self, action):
        self._queue.put(action)


class Event:
    def record(self, stream):
        self.reached = threading.Event()
        stream.enqueue(self.reached.set)

    def query(self):
        for graph in _captures:
            graph.is_broken = True
        return self.reached.is_set()


class Graph:
    def capture_begin(self):
        self.launches, self.is_broken = [], False
        _captures.append(self)

    def capture_end(self):
        _captures.remove(self)
        assert not self.is_broken, "an event was queried during the capture"

    def replay(self):
        for launch in self.launches:
            _current.enqueue(launch().wait)


_current = Stream()


def synchronize():
    """What `.item()` does."""
    event = Event()
    event.record(_current)
    event.reached.wait()


def compute(seconds):
    _current.enqueue(lambda: time.sleep(seconds))


def _launch(group, calls):
    """`calls` holds (ends, what must agree); a collective has no ends."""
    store, rank, ready, done = dist.distributed_c10d._get_default_store(), group.rank(), Event(), threading.Event()
    mine, theirs = [], []
    for ends, signature in calls:
        _counts[group.group_name, ends] += 1
        key = f"{group.group_name}/{ends}/{_counts[group.group_name, ends]}/{signature}"
        mine.append(f"{key}/{rank}")
        theirs += [f"{key}/{member}" for member in ends or range(group.size())]

    def run():
        ready.reached.wait()
        for key in mine:
            store.set(key, "")
        while link_is_cut or not store.check(theirs):
            time.sleep(0.005)
        done.set()

    ready.record(_current)
    pair = frozenset(calls[0][0]) if len(calls) == 1 else frozenset()
    if (group.group_name, pair) not in _communicators:
        _communicators[group.group_name, pair] = Stream()
    _communicators[group.group_name, pair].enqueue(run)
    return done


def _work(done, tensors):
    future = torch.futures.Future()
    future.set_result(tensors)
    _launches[tensors[0].data_ptr()] = done
    return torch._C._distributed_c10d._create_work_from_future(future)


def _call(boxed, tensors, signature, *, peer=None, sends=False, async_op=True):
    group = dist.ProcessGroup.unbox(boxed)
    ends = () if peer is None else (group.rank(), peer) if sends else (peer, group.rank())
    call = (ends, (signature, sum(tensor.numel() for tensor in tensors)))
    if group.group_name in _batches:
        _batches[group.group_name].append(call)
    elif _captures:
        _captures[0].launches.append(functools.partial(_launch, group, [call]))
    elif async_op:
        return _work(_launch(group, [call]), tensors).boxed()
    else:
        _current.enqueue(_launch(group, [call]).wait)
    return dist.Work.boxed(None)  # a null pointer, as from C++


def _all_reduce(tensors, group, _op, _indices, async_op=True, _timeout=-1):
    return tensors, _call(group, tensors, "all_reduce", async_op=async_op)


def _broadcast(tensors, group, root, _tensor, async_op=True, _timeout=-1):
    return tensors, _call(group, tensors, f"broadcast {root}", async_op=async_op)


def _send(tensors, group, peer, _tag):
    return _call(group, tensors, "message", peer=peer, sends=True)


def _recv(tensors, group, peer, _tag):
    return _call(group, tensors, "message", peer=peer)


def _start_batch(group, _device):
    _batches[group.group_name] = []


def _end_batch(group, _device):
    return _work(_launch(group, _batches.pop(group.group_name)), [torch.zeros(1)])


def _done(work, get_future=dist.Work.get_future):
    return _launches[get_future(work).value()[0].data_ptr()]


def _wait(work, timeout=None):
    _current.enqueue(_done(work).wait)
    return True


class _Result:
    """What `get_future_result` returns: it completes when the device has finished the call."""

    def __init__(self, work):
        self.done = _done(work).is_set

    def value(self):
        return 0


def _run_backward(outputs, *args, **kwargs):
    over = _thread.allocate_lock()
    over.acquire()
    run = functools.partial(torch.autograd.Variable._execution_engine.run_backward, outputs, *args, **kwargs)
    _thread.start_new_thread(list, (map(functools.partial.__call__, [run, functools.partial(over.release)]),))
    over.acquire()


def install():
    """Before `init_process_group`, so that to rankwatch all of this is part of torch."""
    global _library
    dist.Backend.register_backend(NAME, dist.ProcessGroupGloo, devices=["cpu"])
    _library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in {
            "allreduce_": _all_reduce,
            "broadcast_": _broadcast,
            "send": _send,
            "recv_": _recv,
        }.items():
            _library.impl(name, kernel, "CPU")
    dist.ProcessGroupGloo.supports_coalescing = True
    dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing = _start_batch, _end_batch
    dist.Work.wait, dist.Work.get_future_result = _wait, lambda work: _Result(work)
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = _run_backward
    torch.cuda.current_stream = lambda device=None: _current
    torch.cuda.is_current_stream_capturing = lambda: bool(_captures)
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.Event, torch.cuda.CUDAGraph = Event, Graph
