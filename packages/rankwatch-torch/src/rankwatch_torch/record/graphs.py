"""CUDA graphs: a captured call sends nothing, and each replay sends it anew."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from rankwatch.record import After, InFlight, Patches, Recorder, Streams
from rankwatch_torch import streams
from rankwatch_torch.record.plans import Plan
from rankwatch_torch.record.works import on_device


def classes() -> list[type]:
    return list(filter(None, (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None))))


def shared(calls: list[Plan]) -> bool | None:
    """What `Recorder.begin` is told of the communicator of a graph with these calls."""
    is_one = len({(plan.handle, None if plan.shared else plan.call.peer) for plan in calls}) == 1
    return calls[0].shared if is_one else None


class Graphs:
    """Keeps the calls of each capture, and records them as one launch at each replay."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._streams = Streams(recorder)
        self._calls: weakref.WeakKeyDictionary[Any, list[Plan]] = weakref.WeakKeyDictionary()
        self._capturing: dict[int, list[Plan]] = {}
        self.on_capture: list[Callable[[], None]] = []

    def install(self, patches: Patches) -> None:
        """Captures only. Each recorder observes replays in its own way."""
        for graph in classes():
            patches.wrap(graph, "capture_begin", self._recorder.around(self._begin))
            patches.wrap(graph, "capture_end", self._recorder.around(self._end))

    def calls_of(self, graph: Any) -> list[Plan]:
        return [
            plan for plan in self._calls.get(graph, ()) if plan.handle and self._recorder.groups.is_open(plan.handle)
        ]

    def capture(self, plan: Plan) -> None:
        if plan.handle and len(self._capturing) == 1:
            next(iter(self._capturing.values())).append(plan)
        elif plan.handle:  # native code began the capture, or several run at once: its replays will not be seen
            self._recorder.groups.stop_counting(plan.handle)

    def _begin(self, graph: Any, *_args: object, **_kwargs: object) -> After | None:
        if id(graph) in self._capturing:
            return None
        self._streams.capture(begins=True)
        self._calls[graph] = self._capturing[id(graph)] = []
        return lambda _result, error: None if error is None else self._stop(graph)

    def _end(self, graph: Any) -> After:
        return lambda _result, _error: self._stop(graph)

    def _stop(self, graph: Any) -> None:
        if self._capturing.pop(id(graph), None) is not None:
            self._streams.capture(begins=False)
            for tell in self.on_capture:
                tell()

    def replay(self, graph: Any) -> After | None:
        """An observer of the graph's method."""
        recorder, calls = self._recorder, self.calls_of(graph)
        if not calls:
            return None
        if streams.capturing():
            return lambda _result, error: None if error else self._capture_all(calls)
        launch, stream = InFlight(recorder), streams.current(calls[0].device)
        options: dict[str, Any] = {"stream": stream, "batched": True, "shared": shared(calls)}

        def begin(plan: Plan) -> None:
            call, first = (plan.handle, plan.backend, plan.call), next(iter(launch.records), None)
            launch.records.append(recorder.begin(*call, numbered=plan.numbered, first=first, **options))

        # The rest follow the launch, so that recording them overlaps the device's work instead of delaying it.
        def after(_result: object, error: BaseException | None) -> None:
            if error is not None:
                return launch.fail(error)
            with on_device(calls[0]):
                for plan in calls[1:]:
                    begin(plan)
                return launch.launched(fence=stream)

        with on_device(calls[0]):
            begin(calls[0])
        return after

    def _capture_all(self, calls: list[Plan]) -> None:
        for plan in calls:
            self.capture(plan)
