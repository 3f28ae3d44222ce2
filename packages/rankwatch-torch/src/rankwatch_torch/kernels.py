"""Recording in the dispatcher, which every c10d call passes: DDP's, DTensor's and a compiled graph's too."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from rankwatch import ANY, Call
from rankwatch.record import After, GroupHandle, Patches, Record, Recorder
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch_torch import calls, private, streams
from rankwatch_torch.backward import Backward
from rankwatch_torch.graphs import Captured, Graphs
from rankwatch_torch.groups import Groups
from rankwatch_torch.private import c10d
from rankwatch_torch.works import Flight, Works

_HOST_BACKENDS = ("gloo", "mpi")
_MOST_PLANS = 1024


class Plan(NamedTuple):
    """All that follows from a call's group and arguments, whenever it is made."""

    handle: GroupHandle | None
    backend: str
    call: Call
    numbered: bool
    device: torch.device
    is_on_host: bool
    is_on_nccl: bool
    is_timed: bool


class Kernels:
    def __init__(self, recorder: Recorder, groups: Groups, works: Works, graphs: Graphs, backward: Backward) -> None:
        self._recorder = recorder
        self._groups = groups
        self._works = works
        self._graphs = graphs
        self._backward = backward
        self._batches: dict[tuple[int, int], Flight] = {}
        self._estimating: set[int] = set()
        self._plans: dict[tuple[object, ...], Plan] = {}
        self.detours = (self._batches, self._estimating)
        """While one of these is not empty, a call means more than its plan says."""

    def install_python_kernels(self, undo: ExitStack) -> None:
        ops = private.library("c10d")
        undo.callback(private.remove_kernels, ops)
        for name, spelling in calls.SPELLINGS.items():
            private.add_kernel(ops, name, self._recorder.around(functools.partial(self._call, spelling)))

    def install(self, patches: Patches, undo: ExitStack) -> None:
        around, functional = self._recorder.around, private.library(private.FUNCTIONAL)
        undo.callback(private.remove_kernels, functional)
        private.add_kernel(functional, "wait_tensor", around(self._works.wait_for_output))
        patches.wrap(c10d.ProcessGroup, private.START_BATCH, around(self._start_batch))
        patches.wrap(c10d.ProcessGroup, private.END_BATCH, around(self._end_batch))
        for backend in private.estimating_backends():
            patches.wrap(backend, private.START_ESTIMATE, around(self._start_estimate))
            patches.wrap(backend, private.END_ESTIMATE, around(self._end_estimate))

    def _call(self, spelling: calls.Spelling, _keys: object, *args: Any) -> After | None:
        with private.plain_tensors():
            first = calls.tensors(args[0]) or (spelling.group > 1 and calls.tensors(args[1]))
            if not first or private.is_fake(first[0]):
                return None
            group = c10d.ProcessGroup.unbox(args[spelling.group])
            facts, outputs = calls.read(spelling, args, group, first[0].device), calls.addresses(args[0])
        after = self.begin(self.plan(spelling, group, facts), group, outputs)
        return functools.partial(_unboxed, after) if after else None

    def plan(self, spelling: calls.Spelling, group: Any, facts: calls.Facts) -> Plan:
        known = self._groups.lookup(group)
        if plan := self._plans.get(key := (known, spelling.op, facts)):
            return plan
        handle, kind = known.handle, facts.device.type
        backend, call = (
            known.backends.get(kind, ""),
            calls.describe(spelling, facts, handle.info.members if handle else ()),
        )
        if on_nccl := streams.is_nccl(backend):
            call.tag = 0  # NCCL pairs messages by order alone
        on_host = backend != "fake" and not on_nccl and (kind == "cpu" or backend in _HOST_BACKENDS)
        numbered = handle is not None and call.peer != handle.rank
        plan = Plan(handle, backend, call, numbered, facts.device, on_host, on_nccl, call.op == "monitored_barrier")
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        if len(facts.send_splits) + len(facts.recv_splits) <= 2:  # uneven splits are seldom the same twice
            self._plans[key] = plan
        return plan

    def begin(self, plan: Plan, group: Any, outputs: Sequence[int]) -> After | None:
        """What it returns takes the call's Work."""
        recorder, thread = self._recorder, threading.get_ident()
        handle, backend, call, numbered, device, on_host, on_nccl, timed = plan
        if handle and not recorder.is_open(handle):
            recorder.stop_counting(handle)  # gloo lets a destroyed group work on
            return None
        if backend == "fake" or not recorder.joined or thread in self._estimating:
            return None
        batch = self._batches.get((thread, id(group))) if self._batches else None
        if on_nccl:
            if batch and call.peer != ANY and group.bound_device_id is None:
                backend = f"{backend}+batch"  # a lazy group gives single messages communicators of their own
            if streams.capturing():
                if handle:
                    self._graphs.capture(Captured(handle, backend, call, numbered, device))
                return None
            stream = streams.current(device)
        else:
            stream = 0 if on_host else FOREIGN_STREAM
        record = recorder.begin(
            handle,
            backend,
            call,
            numbered=numbered,
            stream=stream,
            batched=batch is not None,
            timed=timed,
            on_behalf_of=self._backward.caller(),
        )
        if recorder.is_claimed:
            return None
        return functools.partial(self._returned, record, device if on_nccl else None, batch, outputs)

    def _returned(
        self,
        record: Record,
        device: torch.device | None,
        batch: Flight | None,
        outputs: Sequence[int],
        work: Any,
        error: BaseException | None,
    ) -> None:
        if error is not None:
            self._recorder.fail(record, error)
        elif record.stream and device is None:
            self._recorder.started(record, None, waits_seen=work is not None)
        elif batch and device:
            batch.records.append(record)
            batch.device = device
            self._recorder.started(record, batch.probe, waits_seen=True)
        else:
            flight = Flight([record], device)
            self._works.launched(flight, work, outputs)
            if not device:
                self._backward.launched(flight, self._backward.entered())

    def _start_estimate(self, _backend: object) -> After:
        """Inductor asks NCCL how long calls would take. They have real tensors, and are never sent."""
        return lambda _result, error: None if error else self._estimating.add(threading.get_ident())

    def _end_estimate(self, _backend: object) -> None:
        self._estimating.discard(threading.get_ident())

    def _start_batch(self, group: Any, *_args: object, **_kwargs: object) -> After:
        def after(_result: object, error: BaseException | None) -> None:
            if error is None:
                self._batches[threading.get_ident(), id(group)] = Flight([])

        return after

    def _end_batch(self, group: Any, *_args: object, **_kwargs: object) -> After | None:
        """NCCL launches a batch here, and blocks while it connects to peers that it has not met."""
        batch = self._batches.pop((threading.get_ident(), id(group)), None)
        if batch is None or not batch.records:
            return None
        for record in batch.records:
            self._recorder.waiting(record)

        def after(work: Any, error: BaseException | None) -> None:
            if error is None:
                self._works.launched(batch, work)
            else:
                for record in batch.records:
                    self._recorder.fail(record, error)

        return after


def _unboxed(after: After, result: Any, error: BaseException | None) -> None:
    boxed = result[-1] if isinstance(result, tuple) else result
    after(None if boxed is None else c10d.Work.unbox(boxed), error)
