"""Recording in the dispatcher, which every c10d call passes: DDP's, DTensor's and a compiled graph's too."""

from __future__ import annotations

import functools
import threading
from contextlib import ExitStack
from typing import Any

import torch

from rankwatch import ANY
from rankwatch.record import After, Patches, Record, Recorder
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch_torch import calls, private, streams
from rankwatch_torch.backward import Backward
from rankwatch_torch.graphs import Captured, Graphs
from rankwatch_torch.groups import Groups
from rankwatch_torch.private import c10d
from rankwatch_torch.works import Flight, Works

_HOST_BACKENDS = ("gloo", "mpi")


class Kernels:
    def __init__(self, recorder: Recorder, groups: Groups, works: Works, graphs: Graphs, backward: Backward) -> None:
        self._recorder = recorder
        self._groups = groups
        self._works = works
        self._graphs = graphs
        self._backward = backward
        self._batches: dict[tuple[int, int], Flight] = {}
        self._estimating: set[int] = set()

    def install(self, patches: Patches, undo: ExitStack) -> None:
        around = self._recorder.around
        ops, functional = private.library("c10d"), private.library(private.FUNCTIONAL)
        for library in (ops, functional):
            undo.callback(private.remove_kernels, library)
        for name, spelling in calls.SPELLINGS.items():
            private.add_kernel(ops, name, around(functools.partial(self._call, spelling)))
        private.add_kernel(functional, "wait_tensor", around(self._works.wait_for_output))
        patches.wrap(c10d.ProcessGroup, private.START_BATCH, around(self._start_batch))
        patches.wrap(c10d.ProcessGroup, private.END_BATCH, around(self._end_batch))
        for backend in private.estimating_backends():
            patches.wrap(backend, private.START_ESTIMATE, around(self._start_estimate))
            patches.wrap(backend, private.END_ESTIMATE, around(self._end_estimate))

    def _call(self, spelling: calls.Spelling, _keys: object, *args: Any) -> After | None:
        with private.plain_tensors():
            tensor = next(calls.tensors(args[: spelling.group]), None)
            if tensor is None or private.is_fake(tensor):
                return None
            group = c10d.ProcessGroup.unbox(args[spelling.group])
            known, device = self._groups.lookup(group), tensor.device
            handle, backend = known.handle, known.backends.get(device.type, "")
            call = calls.describe(spelling, args, handle.info.members if handle else ())
        if handle and not self._recorder.is_open(handle):
            self._recorder.stop_counting(handle)  # gloo lets a destroyed group work on
            return None
        if backend == "fake" or not self._recorder.joined or threading.get_ident() in self._estimating:
            return None

        on_nccl = streams.is_nccl(backend)
        numbered = handle is not None and call.peer != handle.rank
        batch = self._batches.get((threading.get_ident(), id(group)))
        if on_nccl:
            call.tag = 0  # NCCL pairs messages by order alone
            if batch and call.peer != ANY and group.bound_device_id is None:
                backend = f"{backend}+batch"  # a lazy group gives single messages communicators of their own
            if streams.capturing():
                if handle:
                    self._graphs.capture(Captured(handle, backend, call, numbered, device))
                return None
            stream = streams.current(device)
        else:
            stream = 0 if device.type == "cpu" or backend in _HOST_BACKENDS else FOREIGN_STREAM
        record = self._recorder.begin(
            handle,
            backend,
            call,
            numbered=numbered,
            stream=stream,
            batched=batch is not None,
            timed=call.op == "monitored_barrier",
            on_behalf_of=self._backward.caller(),
        )
        if self._recorder.is_claimed:
            return None
        return functools.partial(self._returned, record, device if on_nccl else None, batch, args[0])

    def _returned(
        self,
        record: Record,
        device: torch.device | None,
        batch: Flight | None,
        outputs: Any,
        result: Any,
        error: BaseException | None,
    ) -> None:
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else c10d.Work.unbox(boxed)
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
            with private.plain_tensors():
                self._works.launched(flight, work, calls.tensors(outputs))
            self._backward.launched(flight)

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
