"""CUDA graphs: a captured call sends nothing, and each replay sends it anew."""

from __future__ import annotations

import weakref
from typing import Any

from rankwatch.record.guard import After
from rankwatch.record.inflight import InFlight
from rankwatch.record.recorder import Recorder
from rankwatch.record.streams import Streams
from rankwatch.record.tracking.plans import CallPlan, StreamApi


def shared(calls: list[CallPlan]) -> bool | None:
    """What `Recorder.begin` is told of the communicator of a graph with these calls."""
    is_one = len({(plan.handle, None if plan.shared else plan.call.peer) for plan in calls}) == 1
    return calls[0].shared if is_one else None


class Graphs:
    """Keeps the calls of each capture, and records them as one launch at each replay.

    `begin_capture`, `end_capture` and `replay` are observers of a graph's methods, for `Recorder.around`. Where an
    adapter installs none, a group on which a call is captured is compared no more.
    """

    def __init__(self, recorder: Recorder, streams: StreamApi) -> None:
        self._recorder = recorder
        self._streams = streams
        self._order = Streams(recorder)
        self._calls: weakref.WeakKeyDictionary[Any, list[CallPlan]] = weakref.WeakKeyDictionary()
        self._capturing: dict[int, list[CallPlan]] = {}

    def calls_of(self, graph: Any) -> list[CallPlan]:
        """What a replay of the graph sends on groups that are still open."""
        is_open = self._recorder.groups.is_open
        return [plan for plan in self._calls.get(graph, ()) if plan.handle and is_open(plan.handle)]

    def capture(self, plan: CallPlan) -> None:
        """A call goes into the graph that is being captured."""
        if plan.handle and len(self._capturing) == 1:
            next(iter(self._capturing.values())).append(plan)
        elif plan.handle:  # the capture's start was not seen, or several run at once: its replays will not be seen
            self._recorder.groups.stop_counting(plan.handle)

    def begin_capture(self, graph: Any, *_args: object, **_kwargs: object) -> After | None:
        """A capture into the graph is about to begin."""
        if id(graph) in self._capturing:
            return None
        self._order.capture(begins=True)
        self._calls[graph] = self._capturing[id(graph)] = []
        return lambda _result, error: None if error is None else self._stop(graph)

    def end_capture(self, graph: Any) -> After:
        """A capture into the graph is about to end."""
        return lambda _result, _error: self._stop(graph)

    def replay(self, graph: Any) -> After | None:
        """The graph is about to be launched, or to be captured into another."""
        recorder, streams, calls = self._recorder, self._streams, self.calls_of(graph)
        if not calls:
            return None
        if streams.capturing():
            return lambda _result, error: None if error else self._capture_all(calls)
        launch, device = InFlight(recorder), calls[0].device
        stream = streams.current(device)
        options: dict[str, Any] = {"stream": stream, "batched": True, "shared": shared(calls)}

        def begin(plan: CallPlan) -> None:
            call, first = (plan.handle, plan.backend, plan.call), next(iter(launch.records), None)
            launch.records.append(recorder.begin(*call, numbered=plan.numbered, first=first, **options))

        # The rest follow the launch, so that recording them overlaps the device's work instead of delaying it.
        def after(_result: object, error: BaseException | None) -> None:
            if error is not None:
                return launch.fail(error)
            with streams.on_device(device):
                for plan in calls[1:]:
                    begin(plan)
                return launch.launched(fence=stream)

        with streams.on_device(device):
            begin(calls[0])
        return after

    def _stop(self, graph: Any) -> None:
        if self._capturing.pop(id(graph), None) is not None:
            self._order.capture(begins=False)
            self._recorder.journal.changed()  # a compiled module keeps each graph's calls

    def _capture_all(self, calls: list[CallPlan]) -> None:
        for plan in calls:
            self.capture(plan)
