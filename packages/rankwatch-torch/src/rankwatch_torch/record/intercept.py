"""Recording in the dispatcher, which every c10d call passes: DDP's, DTensor's and a compiled graph's too."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch

from rankwatch import State
from rankwatch.record import After, Patches, Record, Recorder, Streams, tracking
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch.record.tracking import CallPlan, Graphs, ReturnedCall, TrackedCall
from rankwatch_torch import private, streams
from rankwatch_torch.private import c10d
from rankwatch_torch.record import ddp, nccl, ops
from rankwatch_torch.record.plans import Plans


def observed_methods() -> list[tuple[type, str, str]]:
    """The methods, apart from a Work's, that both kinds of kernel observe: each one's class, name and meaning."""
    backends = private.backends_with(private.START_GROUP, private.END_GROUP)
    return [
        *((private.GradBucket, name, "read_bucket") for name in ddp.BUCKET_READERS),
        (c10d.ProcessGroup, private.START_BATCH, "start_batch"),
        (c10d.ProcessGroup, private.END_BATCH, "end_batch"),
        *((backend, private.START_GROUP, "start_batch") for backend in backends),
        *((backend, private.END_GROUP, "end_group") for backend in backends),
        (torch.cuda.Event, "record", "record_event"),
        (torch.cuda.Event, "wait", "wait_event"),
        *((graph, "replay", "replay") for graph in streams.graph_classes()),
    ]


class Kernels:
    """The Python recorder's kernels, and its wrappers of torch's methods."""

    def __init__(self, recorder: Recorder, plans: Plans, graphs: Graphs) -> None:
        self._recorder = recorder
        self._plans = plans
        self._graphs = graphs
        self._calls = tracking.CallTracker(recorder, streams, graphs, self._returned)
        self._works = self._calls.works
        self._backward = ddp.Backward(recorder, self._works)
        self._failures = tracking.GroupFailures(recorder, nccl.has_failed)
        self._callers: set[int] = set()
        self._probes = tracking.FutureProbes(c10d.Work.get_future, lambda work: work.get_future_result())

    def install(self, patches: Patches, undo: contextlib.ExitStack, is_replaced: Callable[..., bool | None]) -> None:
        """Put them in place. `is_replaced` is asked before each call, and with True as a backward pass ends."""
        self._backward.at_end = functools.partial(is_replaced, True)
        around, order = self._recorder.around, Streams(self._recorder)
        calls, functional = private.library("c10d"), private.library(private.FUNCTIONAL)
        for library in (calls, functional):
            undo.callback(private.remove_kernels, library)
        for name, schema in ops.schemas().items():
            private.add_kernel(calls, name, around(functools.partial(self._call, schema)), is_replaced)
        for name in private.functional_ops(private.WAIT_OPS):
            private.add_kernel(functional, name, around(self._wait_for_outputs))
        for name in private.functional_ops(private.BATCH_OPS):
            private.add_kernel(
                functional, name, around(lambda *_: self._calls.whole_batch(self._launched_without_work))
            )
        self._works.install(patches, c10d.Work, waits=["wait"], polls=["is_completed"], futures=["get_future"])
        observers: dict[str, Callable[..., After | None]] = {
            "read_bucket": self._backward.read_bucket,
            "start_batch": self._calls.batches.start,
            "end_batch": lambda *_, **__: self._calls.end_batch(self._launched_with_work),
            "end_group": lambda *_, **__: self._calls.end_batch(self._launched_without_work),
            "record_event": functools.partial(_on_event, order.record_event),
            "wait_event": functools.partial(_on_event, order.wait_event),
            "replay": self._graphs.replay,
        }
        for owner, name, meaning in observed_methods():
            patches.wrap(owner, name, around(observers[meaning]))

    def can_be_replaced(self, running: Set[int]) -> bool:
        """Whether no wait or batch that only these wrappers would see is to come, and no running thread makes calls."""
        return self._callers.isdisjoint(running) and self._calls.is_idle

    def _call(self, schema: ops.OpSchema, _keys: object, *args: Any) -> After | None:
        self._callers.add(thread := threading.get_ident())
        with private.plain_tensors():
            group = c10d.ProcessGroup.unbox(args[schema.group]) if schema.group >= 0 else None
            given, outputs = ops.read(schema, args, group), ops.addresses(args[:1])
        if given is None or thread in ops.estimating:
            return None
        plan = self._plans.get(schema, group, given, self._calls.batches.current() is not None)
        if plan is None:
            return None
        if plan.is_on_nccl:
            self._failures.watch(plan.handle, group, plan.device)
        if after := self._calls.begin(plan, _work_in, outputs, ddp.caller()):
            self._backward.entered()
        return after

    def _returned(self, plan: CallPlan, record: Record, work: Any, outputs: Sequence[int]) -> None:
        if record.stream == FOREIGN_STREAM:
            self._recorder.started(record, None, waits_seen=work is not None)
        elif work is None and plan.is_on_nccl and record.call.op in ("send", "recv"):
            self._recorder.finish(record, State.UNOBSERVED)  # it is in a batch that native code has opened
        else:
            call = TrackedCall(self._recorder, [record], plan=plan, probe=self._probes.of(plan, work))
            self._works.launched(call, work, outputs, is_synchronous=work is None or plan.is_synchronous)
            self._backward.launched(call)

    def _wait_for_outputs(self, _keys: object, tensors: Any) -> After:
        with private.plain_tensors():
            return self._works.begin_wait_for_outputs(ops.addresses(tensors))

    def _launched_with_work(self, calls: list[ReturnedCall], work: Any) -> None:
        self._calls.launch_together(calls, work, self._probes.of(calls[0].plan, work), is_synchronous=work is None)

    def _launched_without_work(self, calls: list[ReturnedCall], _result: object) -> None:
        self._calls.launch_together(calls, None, None, is_synchronous=False)


def _on_event(tell: Callable[[object, int], None], event: Any, stream: Any = None) -> After:
    return lambda _result, error: tell(event.cuda_event, streams.number(stream)) if error is None else None


def _work_in(result: Any) -> Any:
    boxed = result[-1] if isinstance(result, tuple) else result
    is_work = isinstance(boxed, torch.ScriptObject) and private.class_of(boxed).endswith("c10d.Work")
    return c10d.Work.unbox(boxed) if is_work else None
