"""Paddle's NCCL on the CPU, with the asynchronous behaviour that its source shows.

A call returns at once and runs on a stream, where it waits for ever unless every peer makes the same one. `sync_op`
and `wait` only order the current stream. A communicator's first use blocks the host. Single messages have a
communicator for each pair; a batch uses the group's, and starts at its end. Data moves through files.
"""

import contextlib
import ctypes
import functools
import os
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import device_stream
import numpy
import paddle
from fake_cuda import FakeCuda
from paddle.base import core
from paddle.distributed import collective, parallel

from rankwatch.record import cuda
from rankwatch_paddle.backend import backend, stores

is_capturing = False

_default_device = {"name": "gpu"}
_groups = {}
_batch = None
_counts = Counter()
_REDUCE = {"SUM": numpy.sum, "AVG": numpy.mean, "MAX": numpy.max, "MIN": numpy.min, "PRODUCT": numpy.prod}


class Stream(device_stream.Stream):
    by_handle: ClassVar = {}

    def __init__(self):
        super().__init__()
        self.stream_base, self.device = self, SimpleNamespace(get_device_id=lambda: 0)
        self.by_handle[self.cuda_stream] = self

    def wait_event(self, event):
        _wait(self, event)

    def wait_stream(self, other):
        event = Event()
        _record(event, other)
        _wait(self, event)


def _wait(stream, event):
    """As Paddle's C++ does it, unseen by the wrappers of Python's methods."""
    stream.enqueue(event.reached.wait)


def _record(event, stream):
    event.reached = threading.Event()
    stream.enqueue(event.reached.set)


@contextlib.contextmanager
def stream_guard(stream):
    global _current
    before, _current = _current, stream
    yield
    _current = before


class Event:
    def __init__(self):
        self.reached = threading.Event()
        self.reached.set()  # as CUDA has it for an event that was never recorded

    def record(self, stream=None):
        _record(self, stream or _current)

    def query(self):
        return self.reached.is_set()


class Task:
    def __init__(self, sync, blocks_host=False):
        self.event, self.sync, self.blocks_host = Event(), sync, blocks_host

    def is_sync(self):
        return self.sync

    def is_completed(self):
        return self.event.query()

    def wait(self, timeout=None):
        _wait(_current, self.event)
        if self.blocks_host:
            synchronize()
        return True

    def synchronize(self):
        _wait(_current, self.event)


def synchronize():
    """What `.item()` does."""
    event = Event()
    event.record()
    event.reached.wait()


def _current_stream(device=None):
    if (device or _default_device["name"]) == "cpu":
        raise TypeError("the CPU has no stream")
    return _current


def compute(seconds):
    _current.enqueue(lambda: time.sleep(seconds))


def _memory(tensor):
    """It does not keep the tensor alive, and neither does a kernel."""
    dtype = str(tensor.dtype).removeprefix("paddle.").replace("bfloat16", "uint16")
    return numpy.frombuffer(
        (ctypes.c_char * int(tensor.size * tensor.element_size())).from_address(tensor.data_ptr()), dtype
    )


def _put(name, values=()):
    path = Path(tempfile.gettempdir(), f"nccl-{os.environ['PADDLE_MASTER']}-{name}")
    path.with_name(path.name + "~").write_bytes(numpy.asarray(values).tobytes())
    path.with_name(path.name + "~").rename(path)


def _get(name, dtype="uint8"):
    path = Path(tempfile.gettempdir(), f"nccl-{os.environ['PADDLE_MASTER']}-{name}")
    while not path.exists():
        time.sleep(0.001)
    return numpy.frombuffer(path.read_bytes(), dtype)


def _communicator(group, pair=()):
    name = f"{group.id}{sorted(pair)}"
    if name not in group.streams:
        _put(f"{name}-{group.rank}")
        for member in pair or range(group.size):
            _get(f"{name}-{member}")
        group.streams[name] = Stream()
    return name


def _number(*channel):
    _counts[channel] += 1
    return "-".join(map(str, (*channel, _counts[channel])))


def _launch(group, communicator, kernel, tasks, on_current):
    stream = _current if on_current else group.streams[communicator]
    ready = Event()
    _record(ready, _current)
    _wait(stream, ready)
    stream.enqueue(kernel)
    for task in () if on_current else tasks:
        _record(task.event, stream)
        if task.sync:
            _wait(_current, task.event)


def _collective(group, op, input, output, root, how, task, on_current=False):
    communicator, is_bfloat = _communicator(group), input.dtype == numpy.uint16
    name = f"{_number(communicator)}-{op}-{input.dtype}-{input.size}-{root}"

    def kernel():
        _put(f"{name}-{group.rank}", input)
        parts = numpy.stack([_get(f"{name}-{member}", input.dtype) for member in range(group.size)])
        if how is None:
            output[:] = parts[root] if op == "broadcast" else parts.ravel()
        elif root in (None, group.rank):
            result = _REDUCE[how.name]((parts.astype("uint32") << 16).view("float32") if is_bfloat else parts, axis=0)
            result = result.view("uint32") >> 16 if is_bfloat else result
            output[:] = numpy.split(result, group.size)[group.rank] if op == "reduce_scatter" else result

    _launch(group, communicator, kernel, [task], on_current)
    return task


def _messages(group, communicator, messages):
    named = [(op, data, f"{_number(op, communicator, *ends)[5:]}-{data.nbytes}") for op, data, ends in messages]

    def kernel():
        for op, data, name in named:
            _put(f"{name}-{op}", data if op == "send" else ())
        for op, data, name in named:
            theirs = _get(f"{name}-{'recv' if op == 'send' else 'send'}", data.dtype)
            if op == "recv":
                data[:] = theirs

    return kernel


def _call(name, group, *args, **kwargs):
    task = _issue(name, group, *args, **kwargs)
    if task.sync:
        _current.enqueue(lambda: args)  # the allocator reuses memory in the current stream's order
    return task


def _issue(name, group, *args, **kwargs):
    op, on_current = name.removesuffix("_on_calc_stream"), name.endswith("_on_calc_stream")
    *args, sync = (*args, *kwargs.values(), *[True] * on_current)
    task, data = Task(sync), _memory(args[0])
    if is_capturing:
        return task
    if op in ("send", "recv"):
        message = (op, data, (group.rank, args[1]) if op == "send" else (args[1], group.rank))
        if _batch is None:
            communicator = _communicator(group, message[2])
            _launch(group, communicator, _messages(group, communicator, [message]), [task], on_current)
        else:
            _communicator(group)
            _batch.append((message, on_current))
        return task
    if op in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        how = args[2] if args[2:] else None
        return _collective(group, op.removesuffix("_tensor"), _memory(args[1]), data, None, how, task, on_current)
    root, how = None if op == "all_reduce" else args[1], None if op == "broadcast" else args[-1]
    return _collective(group, op, data, data, root, how, task, on_current)


def _barrier(group, _device=None):
    token = numpy.zeros(1, "float32")
    return _collective(group, "all_reduce", token, token, None, core.ReduceOp.SUM, Task(True, blocks_host=True))


def _start_batch(_group):
    global _batch
    _batch = []


def _end_batch(group, tasks=None):
    global _batch
    batch, _batch = _batch, None
    assert tasks is None or len(tasks) == len(batch)
    communicator = _communicator(group)
    _launch(group, communicator, _messages(group, communicator, [m for m, _ in batch]), tasks or (), batch[0][1])


def _replace(name, fake):
    real = getattr(core.ProcessGroup, name)
    setattr(
        core.ProcessGroup, name, lambda pg, *a, **k: fake(_groups[pg], *a, **k) if pg in _groups else real(pg, *a, **k)
    )


def install():
    """After `import paddle`, and before the first group."""
    global _current
    _current = Stream()
    if "SHARED_CUDA_RUNTIME" in os.environ:
        shared = FakeCuda(lambda handle, action: Stream.by_handle[handle].enqueue(action), time.monotonic)
        cuda.runtime = lambda: shared.runtime
    make, make_reducer = collective._new_process_group_impl, core.EagerReducer.__init__

    def make_group(transport, store, rank, size, name, *args, group_id=0, **kwargs):
        if transport == "gloo" and not name:  # the API's own, for CPU tensors
            return make(transport, store, rank, size, name, *args, group_id=group_id, **kwargs)
        pg = core.ProcessGroupGloo.create(stores.host("127.0.0.1")[0], 0, 1, group_id)
        _groups[pg] = SimpleNamespace(id=group_id, rank=rank, size=size, streams={})
        return pg

    def reducer(self, parameters, buckets, sparse, pg, *args):
        make_reducer(self, parameters, buckets, sparse, pg, *args)
        token = paddle.zeros([1])
        parameters[0]._register_backward_hook(lambda: _call("all_reduce", _groups[pg], token, core.ReduceOp.SUM, True))

    collective._new_process_group_impl = parallel._new_process_group_impl = make_group
    core.EagerReducer.__init__ = reducer
    ops = ("all_reduce", "reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor", "send", "recv")
    for name in (*ops, *(f"{op}_on_calc_stream" for op in ops)):
        _replace(name, functools.partial(_call, name))
    others = {"barrier": _barrier, "_start_coalescing": _start_batch, "_end_coalescing": _end_batch}
    others |= {"eager_connect": _communicator, "name": lambda _: "NCCL", "size": lambda group: group.size}
    for name, fake in others.items():
        _replace(name, fake)
    core.task, core.is_cuda_graph_capturing = Task, lambda: is_capturing
    core.set_cuda_current_device_id, paddle.set_device = lambda _: None, lambda name: _default_device.update(name=name)
    paddle.device.Event, paddle.device.current_stream = Event, _current_stream
    paddle.device.Stream, paddle.device.stream_guard = Stream, stream_guard
    backend.transport, backend.device_of, backend._place = lambda: "nccl", lambda _: "cuda", lambda _: paddle.CPUPlace()
    to_numpy = backend.PaddleBackend.to_numpy
    backend.PaddleBackend.to_numpy = lambda self, tensor: (synchronize(), to_numpy(self, tensor))[1]
