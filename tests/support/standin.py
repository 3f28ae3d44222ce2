"""A stand-in for NCCL and CUDA that runs on a CPU. It moves no data, and is asynchronous in the same ways.

- A call returns at once, and a thread runs it later, in the order of its stream and its communicator.
- A synchronous collective returns no Work. `wait()` orders streams and does not block; futures complete at once.
- A call ends when every member has started the same one, and otherwise never. Tags are ignored.
- A batch is launched by `_end_coalescing`, and single messages have communicators of their own.
- Backward runs on a thread with no Python frames.
- A captured call runs at each replay, and querying an event during a capture breaks the capture.
- A split connects whatever its members name it. Calls under the time estimator are never sent.
- Aborting a group ends its calls, and the streams behind them go on.
"""

import _thread
import contextlib
import functools
import threading
import time
import types
import warnings
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from device_stream import Stream, Timed

NAME = "slownccl"
_CPU = torch.device("cpu")
link_is_cut = False
device_has_faulted = False

_counts = Counter()
_communicators = {}
_launches = {}
_batches = {}
_captures = []
_estimates = []
_aborted = set()


class Event(Timed):
    def record(self, stream):
        self.reached = threading.Event()
        stream.enqueue(self.reach)

    def query(self):
        if device_has_faulted:
            raise RuntimeError("CUDA error: device-side assert triggered")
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


def _launch(group, calls, batched=False):
    """`calls` holds (ends, what must agree); a collective has no ends."""
    store, rank, ready, done = group.get_group_store(), group.rank(), Event(), threading.Event()
    pair = frozenset() if batched else frozenset(calls[0][0])
    name = ("split" if group.group_desc == "split" else group.group_name, *sorted(pair))
    mine, theirs = [], []
    for ends, signature in calls:
        _counts[name, ends] += 1
        key = f"{name}/{ends}/{_counts[name, ends]}/{signature}"
        mine.append(f"{key}/{rank}")
        theirs += [f"{key}/{member}" for member in ends or range(group.size())]

    def run():
        ready.reached.wait()
        for key in mine:
            store.set(key, "")
        while name[0] not in _aborted and (link_is_cut or not store.check(theirs)):
            time.sleep(0.005)
        done.set()

    ready.record(_current)
    if name not in _communicators:
        _communicators[name] = Stream()
    _communicators[name].enqueue(run)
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
    if _estimates:
        _estimates.append(call)
    elif group.group_name in _batches:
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


def _barrier(tensor, group, _devices, async_op=True, _timeout=-1):
    return _call(group, [tensor], "barrier", async_op=async_op)


def _send(tensors, group, peer, _tag):
    return _call(group, tensors, "message", peer=peer, sends=True)


def _recv(tensors, group, peer, _tag):
    return _call(group, tensors, "message", peer=peer)


def _start_batch(group, _device):
    _batches[group.group_name] = []


def _end_batch(group, _device):
    return _work(_launch(group, _batches.pop(group.group_name), batched=True), [torch.zeros(1)])


def _split(parent, members, *, group_name, **_options):
    store, kind = dist.PrefixStore("split", parent.get_group_store()), dist.ProcessGroup.BackendType.CUSTOM
    place = (members.index(parent.rank()), len(members))
    group = dist.ProcessGroup(store, *place)
    group._set_default_backend(kind)
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, *place))
    group._set_group_name(group_name)
    group._set_group_desc("split")
    return group


@contextlib.contextmanager
def able_to_split():
    """`split_group` asks for an accelerator."""
    dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    with mock.patch.multiple(torch.accelerator, is_available=lambda: True, current_accelerator=lambda: _CPU):
        yield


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


class _Communicator:
    """`ProcessGroupNCCL`, for a group that is put together by hand."""

    Options = types.SimpleNamespace

    def __new__(cls, store, rank, size, _options):
        return dist.ProcessGroupGloo(store, rank, size)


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
            "barrier": _barrier,
            "send": _send,
            "recv_": _recv,
        }.items():
            _library.impl(name, kernel, "CPU")
    gloo = dist.ProcessGroupGloo
    gloo.supports_coalescing = gloo.supports_splitting = gloo.supports_time_estimate = True
    gloo._start_time_estimate, gloo._end_time_estimate = lambda _: _estimates.append(0), lambda _: _estimates.clear()
    dist.ProcessGroup.split_group = _split
    dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing = _start_batch, _end_batch
    dist.Work.wait, dist.Work.get_future_result = _wait, lambda work: _Result(work)
    dist.Work.is_completed = lambda work: _done(work).is_set()
    dist.ProcessGroup.abort = lambda group: _aborted.add(group.group_name)
    dist.ProcessGroupNCCL = _Communicator
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = _run_backward
    torch.cuda.current_stream = lambda device=None: _current
    torch.cuda.is_current_stream_capturing = lambda: bool(_captures)
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.Event, torch.cuda.CUDAGraph = Event, Graph
