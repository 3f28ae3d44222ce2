"""DataParallel's gradient all-reduce. Paddle issues it from C++, so its bookkeeping is followed here step by step.

Paddle hooks each parameter's gradient. A bucket goes out, inside such a hook, once its own gradients and every earlier
bucket are ready. One hook of ours before Paddle's and one after it bracket that.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from copy import copy
from math import prod
from typing import Any

from rankwatch import Call
from rankwatch.record import After, Patches, Record, Recorder
from rankwatch_paddle import private
from rankwatch_paddle.record.calls import dtype_name
from rankwatch_paddle.record.flights import Flights
from rankwatch_paddle.record.groups import Groups, Known


class Buckets:
    """Which calls each gradient sets off. It holds no tensor, as the parameters' hooks hold it."""

    def __init__(
        self, parameters: Sequence[Any], buckets: Sequence[Sequence[int]], sparse: Sequence[bool], finds_unused: bool
    ) -> None:
        self._nodes = [private.node_of(parameter).node_ptr() for parameter in parameters]
        self._buckets = buckets
        self._bucket_of = {index: number for number, bucket in enumerate(buckets) for index in bucket}
        self._finds_unused = finds_unused
        self._unused: list[int] | None = None
        self._to_mark: list[int] = []
        self._waiting: list[set[int]] = []
        self._next = len(buckets)
        self._calls = [
            Call("all_reduce")  # several calls, whose sizes depend on the data
            if sparse[bucket[0]]
            else _sum(dtype_name(parameters[bucket[0]].dtype), sum(prod(parameters[i].shape) for i in bucket))
            for bucket in buckets
        ]

    @property
    def are_out(self) -> bool:
        return self._next == len(self._buckets)

    def prepare(self, outputs: Iterable[Any]) -> None:
        """Without `find_unused_parameters`, Paddle looks for them in the first step alone."""
        if self._finds_unused or self._unused is None:
            reached = _nodes_behind(outputs)
            self._unused = [index for index, node in enumerate(self._nodes) if node not in reached]
        self._to_mark, self._waiting, self._next = list(self._unused), list(map(set, self._buckets)), 0

    def ready(self, index: int) -> list[Call]:
        if self.are_out:
            return []  # under no_sync, or after the last bucket
        for one in (*self._to_mark, index):
            self._waiting[self._bucket_of[one]].discard(one)
        first, self._to_mark = self._next, []
        while not self.are_out and not self._waiting[self._next]:
            self._next += 1
        launched = list(map(copy, self._calls[first : self._next]))
        return [*launched, _sum("int32", len(self._nodes))] if self.are_out and self._finds_unused else launched


def _sum(dtype: str, count: int) -> Call:
    return Call("all_reduce", dtype, count, "sum")


def _nodes_behind(outputs: Iterable[Any]) -> set[int]:
    reached, todo = set(), [node for one in outputs if not one.stop_gradient and (node := private.node_of(one))]
    while todo:
        for node in todo.pop().next_functions:
            if node is not None and (address := node.node_ptr()) not in reached:
                reached.add(address)
                todo.append(node)
    return reached


class Reducers:
    def __init__(self, recorder: Recorder, groups: Groups, flights: Flights) -> None:
        self._recorder = recorder
        self._groups = groups
        self._flights = flights
        self._buckets: weakref.WeakKeyDictionary[Any, Buckets] = weakref.WeakKeyDictionary()
        self._in_hook: dict[Buckets, tuple[Known, list[Record]]] = {}

    def install(self, patches: Patches) -> None:
        around, core = self._recorder.around, private.core
        patches.wrap(core.EagerReducer, "__init__", around(self._made))
        patches.wrap(core.EagerReducer, "prepare_for_backward", around(self._prepare))
        patches.wrap(core.eager, "run_backward", around(lambda *_args, **_kwargs: self._backward_ended))

    def _made(
        self,
        reducer: Any,
        parameters: Sequence[Any],
        indices: Sequence[Sequence[int]],
        sparse: Sequence[bool],
        process_group: Any,
        _limits: object,
        finds_unused: bool,
    ) -> After | None:
        if process_group is None:
            return None
        buckets, known = Buckets(parameters, indices, sparse, finds_unused), self._groups.lookup(process_group)
        before, after = self._recorder.shield(self._before_hook), self._recorder.shield(self._after_hook)
        for index, parameter in enumerate(parameters):
            private.after_gradient(parameter, functools.partial(before, known, buckets, index))

        def made(_result: None, error: BaseException | None) -> None:
            if error is None:
                self._buckets[reducer] = buckets
                for parameter in parameters:
                    private.after_gradient(parameter, functools.partial(after, buckets))

        return made

    def _prepare(self, reducer: Any, tensors: Sequence[Any]) -> After | None:
        buckets = self._buckets.get(reducer)
        if buckets is None:  # it is older than the recording, and does not show its group
            self._groups.stop_counting_all()
            return None
        return lambda _result, error: None if error else buckets.prepare(tensors)

    def _before_hook(self, known: Known, buckets: Buckets, index: int) -> None:
        records: list[Record] = []
        for call in buckets.ready(index):
            if records:  # only the last is seen to end
                self._recorder.started(records[-1], None, waits_seen=True)
            records += filter(None, [self._flights.begin(known, self._groups.open_handle(known), call)])
        if records:
            self._in_hook[buckets] = (known, records)

    def _after_hook(self, buckets: Buckets) -> None:
        _, records = self._in_hook.pop(buckets, (None, []))
        for record in records:
            if not record.stream or (buckets.are_out and record is records[-1]):
                self._flights.launched(record, None)  # the current stream waits for all of them after the last
            else:
                self._recorder.started(record, None, waits_seen=True)

    def _backward_ended(self, _result: object, error: BaseException | None) -> None:
        """When Paddle's hook raises, ours after it does not run."""
        while error is not None and self._in_hook:
            known, records = self._in_hook.popitem()[1]
            self._recorder.fail(records[-1], error)
            if known.handle and not self._recorder.hooks.is_comm_error(error):
                self._recorder.groups.stop_counting(known.handle)  # some of them may have gone out
