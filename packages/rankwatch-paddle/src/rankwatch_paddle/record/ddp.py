"""DataParallel's gradient all-reduce. Paddle issues it from C++, so its bookkeeping is followed here step by step.

Paddle hooks each parameter's gradient. A bucket goes out, inside such a hook, once its own gradients and every earlier
bucket are ready. One hook of ours before Paddle's and one after it bracket that.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

from rankwatch import Call, State
from rankwatch.record import After, Patches, Record, Recorder
from rankwatch.record.tracking import CallPlan
from rankwatch_paddle import private
from rankwatch_paddle.record.groups import Groups, PaddleGroup
from rankwatch_paddle.record.intercept import Calls
from rankwatch_paddle.record.ops import dtype_name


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
        """Whether every bucket of this step has been sent."""
        return self._next == len(self._buckets)

    def prepare(self, outputs: Iterable[Any]) -> None:
        """Start a step. Without `find_unused_parameters`, Paddle looks for them in the first step alone."""
        if self._finds_unused or self._unused is None:
            reached = _nodes_behind(outputs)
            self._unused = [index for index, node in enumerate(self._nodes) if node not in reached]
        self._to_mark, self._waiting, self._next = list(self._unused), list(map(set, self._buckets)), 0

    def ready(self, index: int) -> list[Call]:
        """The calls that go out now that this parameter has its gradient."""
        if self.are_out:
            return []  # under no_sync, or after the last bucket
        for one in (*self._to_mark, index):
            self._waiting[self._bucket_of[one]].discard(one)
        first, self._to_mark = self._next, []
        while not self.are_out and not self._waiting[self._next]:
            self._next += 1
        launched = self._calls[first : self._next]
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
    """Observes each DataParallel's reducer, and records the calls that it makes."""

    def __init__(self, recorder: Recorder, groups: Groups, calls: Calls) -> None:
        self._recorder = recorder
        self._groups = groups
        self._calls = calls
        self._buckets: weakref.WeakKeyDictionary[Any, Buckets] = weakref.WeakKeyDictionary()
        self._in_hook: dict[Buckets, list[tuple[CallPlan, Record]]] = {}

    def install(self, patches: Patches) -> None:
        """Wrap the making of a reducer, the start of its step, and the backward pass."""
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
        buckets, group = Buckets(parameters, indices, sparse, finds_unused), self._groups.lookup(process_group)
        before, after = self._recorder.shield(self._before_hook), self._recorder.shield(self._after_hook)
        for index, parameter in enumerate(parameters):
            private.after_gradient(parameter, functools.partial(before, group, buckets, index))

        def made(_result: None, error: BaseException | None) -> None:
            if error is None:
                self._buckets[reducer] = buckets
                for parameter in parameters:
                    private.after_gradient(parameter, functools.partial(after, buckets))

        return made

    def _prepare(self, reducer: Any, tensors: Sequence[Any]) -> After | None:
        buckets = self._buckets.get(reducer)
        if buckets is None:  # it is older than the recording, and does not show its group
            self._groups.adopt()
            self._groups.stop_counting(*self._groups.tracked.values())
            return None
        return lambda _result, error: None if error else buckets.prepare(tensors)

    def _before_hook(self, group: PaddleGroup, buckets: Buckets, index: int) -> None:
        issued: list[tuple[CallPlan, Record]] = []
        for call in buckets.ready(index):
            if issued:  # only the last is seen to end
                self._recorder.started(issued[-1][1], None, waits_seen=True)
            plan = self._calls.plans.of(group, call)
            if self._groups.admits_call(group) and (record := self._calls.tracker.issue(plan)):
                issued.append((plan, record))
        if issued:
            self._in_hook[buckets] = issued

    def _after_hook(self, buckets: Buckets) -> None:
        issued = self._in_hook.pop(buckets, [])
        for plan, record in issued:
            if plan.is_on_host or (buckets.are_out and record is issued[-1][1]):
                self._calls.returned(plan, record, None)  # the current stream waits for all of them after the last
            else:
                self._recorder.started(record, None, waits_seen=True)

    def _backward_ended(self, _result: object, error: BaseException | None) -> None:
        """When Paddle's hook raises, ours after it does not run."""
        while error is not None and self._in_hook:
            plan, record = self._in_hook.popitem()[1][-1]
            self._recorder.fail(record, error)
            if record.state is not State.FAILED:  # it was this rank's own error, and some of them may have gone out
                self._groups.stop_counting(plan.group)
