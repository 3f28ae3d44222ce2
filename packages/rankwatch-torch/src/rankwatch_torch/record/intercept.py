"""Recording in the dispatcher, which every c10d call passes: DDP's, DTensor's and a compiled graph's too."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch

from rankwatch import Call, State
from rankwatch.record import After, Batches, InFlight, Patches, Record, Recorder, Streams
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch_torch import private, streams
from rankwatch_torch.private import c10d
from rankwatch_torch.record import ddp, graphs, nccl, ops, plans
from rankwatch_torch.record.graphs import Graphs
from rankwatch_torch.record.plans import Plan, Plans
from rankwatch_torch.record.works import TorchCall, Works, on_device


class Kernels:
    """The Python recorder's kernels, and its wrappers of torch's methods."""

    def __init__(self, recorder: Recorder, plans: Plans, graphs: Graphs, estimating: set[int]) -> None:
        self._recorder = recorder
        self._plans = plans
        self._graphs = graphs
        self._estimating = estimating
        self._works = Works(recorder)
        self._backward = ddp.Backward(recorder, self._works)
        self._batches = Batches(recorder)
        self._in_batch: dict[int, tuple[Plan, list[int]]] = {}
        self._callers: set[int] = set()
        self._failures = nccl.Failures(recorder)

    def install(self, patches: Patches, undo: contextlib.ExitStack, is_replaced: Callable[..., bool | None]) -> None:
        """`is_replaced` is asked before each call, and with True at the end of a backward pass that made one."""
        self._backward.at_end = functools.partial(is_replaced, True)
        around, order = self._recorder.around, Streams(self._recorder)
        calls, functional = private.library("c10d"), private.library(private.FUNCTIONAL)
        for library in (calls, functional):
            undo.callback(private.remove_kernels, library)
        for name, schema in ops.schemas().items():
            private.add_kernel(calls, name, around(functools.partial(self._call, schema)), is_replaced)
        observers = dict.fromkeys(private.WAIT_OPS, self._works.wait_for_outputs) | {
            private.BATCH_OP: self._whole_batch
        }
        for name, observe in observers.items():
            if private.has_op(private.FUNCTIONAL, name):
                private.add_kernel(functional, name, around(observe))
        self._works.install(patches)
        patches.wrap(c10d.ProcessGroup, private.START_BATCH, around(self._batches.start))
        patches.wrap(c10d.ProcessGroup, private.END_BATCH, around(self._end_batch))
        for backend in private.backends_with(private.START_GROUP, private.END_GROUP):
            patches.wrap(backend, private.START_GROUP, around(self._batches.start))
            patches.wrap(backend, private.END_GROUP, around(functools.partial(self._end_batch, has_work=False)))
        patches.wrap(torch.cuda.Event, "record", around(functools.partial(_on_event, order.record_event)))
        patches.wrap(torch.cuda.Event, "wait", around(functools.partial(_on_event, order.wait_event)))
        for name in ddp.BUCKET_READERS:
            patches.wrap(private.GradBucket, name, around(self._backward.read_bucket))
        for graph in graphs.classes():
            patches.wrap(graph, "replay", around(self._graphs.replay))
        self._recorder.monitor.each_tick(self._failures.poll)

    def can_be_replaced(self, running: Set[int]) -> bool:
        """Whether no wait or batch that only these wrappers would see is to come, and no running thread makes calls."""
        return (
            self._callers.isdisjoint(running)
            and not self._batches.any_is_open
            and not self._works.has_open_call_on_host
        )

    def _call(self, schema: ops.OpSchema, _keys: object, *args: Any) -> After | None:
        self._callers.add(threading.get_ident())
        with private.plain_tensors():
            group = c10d.ProcessGroup.unbox(args[schema.group]) if schema.group >= 0 else None
            given, outputs = ops.read(schema, args, group), ops.addresses(args[:1])
        if given is None or threading.get_ident() in self._estimating:
            return None
        batch = self._batches.current()
        plan = self._plans.get(schema, group, given, batch is not None)
        if plan is None:
            return None
        if not plan.is_on_nccl:
            return self._begin(plan, 0 if plan.is_on_host else FOREIGN_STREAM, None, outputs)
        if plan.handle:
            self._failures.watch(plan.handle, group, plan.device)
        with on_device(plan):
            if streams.capturing():
                self._graphs.capture(plan)
                return None
            return self._begin(plan, streams.current(plan.device), batch, outputs)

    def _begin(self, plan: Plan, stream: int, batch: InFlight | None, outputs: Sequence[int]) -> After:
        recorder, caller = self._recorder, ddp.caller()
        record = recorder.begin(
            *(plan.handle, plan.backend, plan.call),
            numbered=plan.numbered,
            stream=stream,
            batched=batch is not None,
            timed=plan.is_timed,
            on_behalf_of=caller,
            shared=plan.shared,
            first=batch.first if batch else None,
        )
        connect = None
        if plans.is_first_use(plan):
            connect = recorder.begin(plan.handle, nccl.CONNECT, Call("connect"), on_behalf_of=caller)
        is_claimed = recorder.claims.get(threading.get_ident()) is not None
        if batch is not None:
            batch.first = batch.first or record
        self._backward.entered()

        def after(result: Any, error: BaseException | None) -> None:
            if connect:
                has_failed = error is not None and recorder.hooks.is_comm_error(error)
                recorder.finish(connect, State.FAILED if has_failed else State.FINISHED)
            if is_claimed:
                return
            if error is not None:
                recorder.fail(record, error)
            elif batch is not None:
                self._in_batch.setdefault(threading.get_ident(), (plan, []))[1].extend(outputs)
                self._batches.add(batch, record)
            else:
                self._returned(plan, record, _work_in(result), outputs)

        return after

    def _returned(self, plan: Plan, record: Record, work: Any, outputs: Sequence[int]) -> None:
        if record.stream == FOREIGN_STREAM:
            self._recorder.started(record, None, waits_seen=work is not None)
        elif work is None and plan.is_on_nccl and record.call.op in ("send", "recv"):
            self._recorder.finish(record, State.UNOBSERVED)  # it is in a batch that native code has opened
        else:
            call = TorchCall(self._recorder, [record], plan=plan)
            self._works.launched(call, work, outputs, is_synchronous=work is None or plan.is_synchronous)
            self._backward.launched(call)

    def _end_batch(self, *_args: object, has_work: bool = True, **_kwargs: object) -> After | None:
        batch = self._batches.end()
        if batch is None:
            return None
        plan, outputs = self._in_batch.pop(threading.get_ident())
        call = TorchCall(self._recorder, batch.records, plan=plan)

        def after(work: Any, error: BaseException | None) -> None:
            if error is not None:
                call.fail(error)
            else:
                is_synchronous = has_work and work is None
                self._works.launched(call, work if has_work else None, outputs, is_synchronous=is_synchronous)

        return after

    def _whole_batch(self, *_args: object) -> After:
        """Observes the functional op that opens and launches a batch of messages from C++."""
        self._batches.start()(None, None)

        def after(_result: object, error: BaseException | None) -> None:
            if end := self._end_batch(has_work=False):
                end(None, error)

        return after


def _on_event(tell: Callable[[object, int], None], event: Any, stream: Any = None) -> After:
    def after(_result: object, error: BaseException | None) -> None:
        if error is None:
            tell(event, streams.current() if stream is None else streams.number(stream))

    return after


def _work_in(result: Any) -> Any:
    boxed = result[-1] if isinstance(result, tuple) else result
    is_work = isinstance(boxed, torch.ScriptObject) and private.class_of(boxed).endswith("c10d.Work")
    return c10d.Work.unbox(boxed) if is_work else None
