"""Recording at the process group's methods, which every eager call passes, and at the C++ ops that go round them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import paddle

from rankwatch import State
from rankwatch.record import After, Patches, Record, Recorder
from rankwatch.record.tracking import CallPlan, CallTracker, Graphs, ReturnedCall, TrackedCall
from rankwatch_paddle import private, streams
from rankwatch_paddle.record import ops
from rankwatch_paddle.record.groups import Groups, PaddleGroup
from rankwatch_paddle.record.plans import Plans

_OUT_OF_STEP = (
    "Paddle's gloo pairs calls by how many each rank has made on the group, sends and receives included, so a message"
    " can hang a correct job in a group of three or more. Send on a group of the two ranks alone."
)


class Calls:
    """Observes Paddle's calls. gloo's are over when they return; NCCL's run on, on a stream."""

    def __init__(self, recorder: Recorder, groups: Groups) -> None:
        self.tracker = CallTracker(recorder, streams, Graphs(recorder, streams), self.returned)
        self.plans = Plans(groups, self.tracker.batches)
        self._recorder = recorder
        self._groups = groups

    def install(self, patches: Patches) -> None:
        """Wrap the methods of process groups and of their tasks, and the C++ ops."""
        around, owner = self._recorder.around, private.core.ProcessGroup
        methods = {"waits": ["wait", "synchronize"], "polls": ["is_completed"]}
        self.tracker.works.install(patches, private.core.task, has_timeouts=False, **methods)
        for name, schema in ops.METHODS.items():
            fewest, older = ops.OLDER_OVERLOADS.get(name, (0, schema))
            patches.wrap(owner, name, around(functools.partial(self._method, schema, fewest, older)))
        patches.wrap(owner, private.START_BATCH, around(self.tracker.batches.start))
        patches.wrap(owner, private.END_BATCH, around(self._end_batch))
        for module, table in zip(private.operators(), (ops.OPERATORS, ops.OLDER_OPERATORS), strict=True):
            for name in table.keys() & vars(module).keys():  # builds differ in their ops
                patches.wrap(module, name, around(functools.partial(self._operator, table[name])))

    def returned(self, plan: CallPlan, record: Record, task: Any, _outputs: Sequence[int] = ()) -> None:
        """Follow a call that has returned. `task` is None for one that the current stream waits for."""
        if plan.is_on_host:
            self._recorder.finish(record)
        elif not plan.is_on_nccl:
            self._recorder.started(record, None, waits_seen=True)
        else:
            call, is_sync = TrackedCall(self._recorder, [record], plan=plan), task is None or task.is_sync()
            if not is_sync:
                call.probe = streams.TaskEnd(task).passed
            elif not record.is_followed:  # Paddle's own event serves where its CUDA runtime is linked statically
                call.probe = streams.Mark().passed
            awaited = task if not is_sync or plan.call.op == "barrier" else None
            self.tracker.works.launched(call, awaited, is_synchronous=is_sync, stream=record.stream)

    def _method(
        self, schema: ops.OpSchema, fewest: int, older: ops.OpSchema, native: Any, /, *args: Any, **kwargs: Any
    ) -> After | None:
        group = self._groups.lookup(native)
        plan = self.plans.get(older if len(args) + len(kwargs) < fewest else schema, group, args, kwargs)
        after = self.tracker.begin(plan) if plan else None
        return self._explaining(group, after) if after and group.has_messages else after

    def _operator(self, schema: ops.OpSchema, /, *args: Any, **kwargs: Any) -> After | None:
        if not schema.parameters:
            kwargs = {name: value for name, value in itertools.pairwise(args) if isinstance(name, str)}
            args = ()
        given = ops.bind(schema, args, kwargs)
        id = given.get("ring_id", 0)
        group = self._groups.by_id(id) if isinstance(id, int) and given.get("nranks") != 1 else None
        if group and group.handle and not paddle.in_dynamic_mode():
            # It goes into a compiled program, whose runs are not seen; and another rank may run the same line eagerly.
            self._groups.stop_counting(group)
            return None
        plan = self.plans.get(schema, group, args, kwargs) if group else None
        after = self.tracker.begin(plan, lambda _tensor: None) if plan else None
        return self._explaining(group, after) if after and group and group.has_messages else after

    def _explaining(self, group: PaddleGroup, after: After) -> After:
        def explain(result: object, error: BaseException | None) -> None:
            after(result, error)
            if error is not None and "TIMEOUT" in str(error):
                self.plans.warn(_OUT_OF_STEP)

        return explain if group.size > 2 else after

    def _end_batch(self, _process_group: Any, tasks: object = None) -> After | None:
        def launched(calls: list[ReturnedCall], _result: object) -> None:
            for plan, record, task, _ in calls:
                if task is None or tasks or task.is_sync():
                    self.returned(plan, record, task)
                else:  # Paddle records no event for a task that it is not handed here
                    self._recorder.finish(record, State.UNOBSERVED)

        return self.tracker.end_batch(launched)
