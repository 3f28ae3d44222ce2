"""The CUDA functions that the recorder calls, as real C callbacks over streams that a test owns."""

import ctypes
from types import SimpleNamespace

from rankwatch.record import cuda


class FakeCuda:
    """`enqueue(handle, action)` must run the action once that stream has done its earlier work."""

    def __init__(self, enqueue, clock):
        self.device = 0
        self.errors = {}
        """The code with which a function fails, by its name."""
        self.events = [None]
        self._enqueue, self._clock = enqueue, clock
        self._callbacks = {
            f"cuda{name}": ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(self._entry(name))
            for name, arguments in cuda.FUNCTIONS.items()
        }
        self.runtime = cuda.Runtime(SimpleNamespace(**self._callbacks))

    def _entry(self, name):
        function = getattr(self, name, lambda *_: 0)
        return lambda *arguments: self.errors.get(name) or function(*arguments) or 0

    def EventCreateWithFlags(self, made, flags):
        self.events.append(SimpleNamespace(is_timed=not flags & cuda.DISABLE_TIMING, times=[0.0]))
        made[0] = len(self.events) - 1

    def EventRecord(self, event, stream):
        times = self.events[event].times = []
        self._enqueue(stream or 0, lambda: times.append(self._clock()))

    def EventQuery(self, event):
        return 0 if self.events[event].times else cuda.NOT_READY

    def EventElapsedTime(self, milliseconds, *events):
        earlier, later = (self.events[event] for event in events)
        if not (earlier.is_timed and later.is_timed):
            return 400
        if not (earlier.times and later.times):
            return cuda.NOT_READY
        milliseconds[0] = (later.times[0] - earlier.times[0]) * 1000
        return 0

    def GetDevice(self, device):
        device[0] = self.device

    def SetDevice(self, device):
        self.device = device
