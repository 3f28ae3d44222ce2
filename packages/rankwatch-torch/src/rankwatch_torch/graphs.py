"""CUDA graphs: a captured call sends nothing, and each replay sends it anew."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch

from rankwatch import Call
from rankwatch.record import After, GroupHandle, Patches, Recorder
from rankwatch_torch import streams
from rankwatch_torch.works import Flight, Works


class Captured(NamedTuple):
    group: GroupHandle
    backend: str
    call: Call
    numbered: bool
    device: torch.device


class Graphs:
    def __init__(self, recorder: Recorder, works: Works) -> None:
        self._recorder = recorder
        self._works = works
        self._calls: weakref.WeakKeyDictionary[Any, list[Captured]] = weakref.WeakKeyDictionary()
        self._capturing: dict[int, list[Captured]] = {}

    def install(self, patches: Patches) -> None:
        for graph in filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))):
            patches.wrap(graph, "capture_begin", self._recorder.around(self._begin))
            patches.wrap(graph, "capture_end", self._recorder.around(self._end))
            patches.wrap(graph, "replay", self._recorder.around(self._replay))

    def capture(self, captured: Captured) -> None:
        if len(self._capturing) == 1:
            next(iter(self._capturing.values())).append(captured)
        else:  # native code began the capture, or several run at once: its replays will not be seen
            self._recorder.stop_counting(captured.group)

    def _begin(self, graph: Any, *_args: object, **_kwargs: object) -> After | None:
        if id(graph) in self._capturing:
            return None
        self._recorder.monitor.pause()  # querying an event, from any thread, would break the capture
        self._calls[graph] = self._capturing[id(graph)] = []
        return lambda _result, error: None if error is None else self._stop(graph)

    def _end(self, graph: Any) -> After:
        return lambda _result, _error: self._stop(graph)

    def _stop(self, graph: Any) -> None:
        if self._capturing.pop(id(graph), None) is not None:
            self._recorder.monitor.resume()

    def _replay(self, graph: Any) -> After | None:
        calls = [call for call in self._calls.get(graph, ()) if self._recorder.is_open(call.group)]

        # After the launch, so that recording overlaps the device's work instead of delaying it.
        def after(_result: object, error: BaseException | None) -> None:
            if error is None and streams.capturing():
                for call in calls:
                    self.capture(call)
            elif error is None:
                stream = streams.current(calls[0].device)
                records = [
                    self._recorder.begin(group, backend, call, numbered=numbered, stream=stream, batched=True)
                    for group, backend, call, numbered, _ in calls
                ]
                self._works.launched(Flight(records, calls[0].device), None)

        return after if calls else None
