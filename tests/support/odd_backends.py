"""Third parties' backends, made of the MPI one: one that is wrong, and a stand-in for a GPU's.

On the stand-in a call returns at once, and its group's stream runs it later, one call or batch at a time.
"""

import dataclasses
import threading
import time

from device_stream import Stream, Timed

from rankwatch import Unsupported
from rankwatch.backend import Backend, Connection, Device, Work
from rankwatch_mpi.backend import MpiBackend
from rankwatch_mpi.plugin import SUPPORT, rankwatch_backend

DELAY = 0.01
MEMORY = 1 << 20
_current = Stream()


def offer(name):
    device = dataclasses.replace(SUPPORT, device="gpu", transport="slow", tags=False)
    backend, support = {"wrong": (WrongBackend, [SUPPORT]), "slowgpu": (GpuBackend, [device])}[name]
    return dataclasses.replace(rankwatch_backend(), name=name, load=backend, support=support)


class WrongBackend(MpiBackend):
    """Rank 1's output loses its last element once it has 256, and rank 0's call fails at 1,024."""

    def bare_call(self, native, request):
        call = super().bare_call(native, request)

        def spoiled():
            if request.count >= 1024 and native.rank == 0:
                raise RuntimeError("the link went down")
            call()
            if request.count >= 256 and native.rank == 1:
                request.output[-1] = 0

        return spoiled


class Event(Timed):
    def __init__(self, stream=_current):
        super().__init__(enable_timing=True)
        self.reached = threading.Event()
        stream.enqueue(self.reach)


class Queued(Work):
    on_device = True

    def __init__(self, event):
        self.event = event

    def poll(self):
        return self.event.reached.is_set()

    def order(self):
        _current.wait_event(self.event)
        return self


class GpuConnection(Connection):
    def __init__(self, inner):
        self.inner, self.native, self.queue = inner, inner.native, Stream()

    def run(self, request):
        return self.run_batch([request])[0] if request.device else self.inner.run(request)

    def run_batch(self, requests):
        requests = list(map(dataclasses.replace, requests))  # the core lets go of their tensors when this returns
        self.queue.wait_event(Event())
        self.queue.enqueue(lambda: (time.sleep(DELAY), [work.wait(60) for work in self.inner.run_batch(requests)]))
        work = Queued(Event(self.queue))
        return [work.order() if requests[0].sync else work]

    def abort(self):
        self.inner.abort()

    def close(self):
        self.inner.close()


class Gpu(Device):
    name = "gpu:0 Stand-in"
    event = Event

    def free_bytes(self):
        return MEMORY


class GpuBackend(MpiBackend):
    def connect(self, group):
        return GpuConnection(super().connect(group))

    bare_call, bare_exchange = Backend.bare_call, Backend.bare_exchange

    def take_device(self, device, local_rank):
        return Gpu()

    def describe(self, tensor):
        return "gpu", *super().describe(tensor)[1:]

    def allocate(self, count, dtype, device):
        if device != "gpu":
            raise Unsupported(device)
        return super().allocate(count, dtype, "cpu")

    def from_numpy(self, values, dtype, device):
        return super().from_numpy(values, dtype, "cpu")

    def to_numpy(self, tensor):
        Event().synchronize()
        return tensor
