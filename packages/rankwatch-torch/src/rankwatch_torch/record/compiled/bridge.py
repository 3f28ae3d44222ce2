"""Python's side of kernels.cpp: the answers that it asks for once, and then repeats."""

from __future__ import annotations

import inspect
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch

from rankwatch import Call
from rankwatch.record import Patches, Recorder
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch_torch import private, streams
from rankwatch_torch.private import c10d
from rankwatch_torch.record import ddp, graphs, nccl, ops, plans
from rankwatch_torch.record.graphs import Graphs
from rankwatch_torch.record.plans import Plans


class CompiledKernels:
    """Installs the compiled kernels, and the compiled wrappers of torch's methods."""

    def __init__(self, module: Any, recorder: Recorder, plans: Plans, graphs: Graphs, estimating: set[int]) -> None:
        self._module = module
        self._recorder = recorder
        self._plans = plans
        self._graphs = graphs
        self._estimating = estimating

    def install(self, patches: Patches, undo: ExitStack) -> None:
        recorder, module = self._recorder, self._module
        answers: dict[str, Any] = {
            "plan": self._plan,
            "capture": self._graphs.capture,
            "replayed": self._replayed,
            "is_real": _is_real,
            "is_capturing": streams.capturing,
            "stream_number": streams.number_by_id,
            "caller": ddp.caller,
            "backward_code": private.backward_code,
            "fail": recorder.fail,
            "is_comm_error": recorder.hooks.is_comm_error,
        }
        seam = SimpleNamespace(broke=self._broke, **{name: recorder.shield(one) for name, one in answers.items()})
        private.hide_from_compiler(CompiledKernels._broke)
        private.hide_from_compiler(seam.plan)  # and so every shield, as they share their code
        waits = [name for name in private.WAIT_OPS if private.has_op(private.FUNCTIONAL, name)]
        batches = [name for name in [private.BATCH_OP] if private.has_op(private.FUNCTIONAL, name)]
        module.install(seam, recorder.claims, self._estimating, FOREIGN_STREAM)
        self._forget()
        module.register(ops.schemas(), waits, batches)
        undo.callback(module.uninstall)
        methods = [
            *((c10d.Work, name, name) for name in ("wait", "get_future", "is_completed")),
            *((private.GradBucket, name, "read_bucket") for name in ddp.BUCKET_READERS),
            (c10d.ProcessGroup, private.START_BATCH, "start_batch"),
            (c10d.ProcessGroup, private.END_BATCH, "end_batch"),
            (torch.cuda.Event, "record", "record_event"),
            (torch.cuda.Event, "wait", "wait_event"),
            *((graph, "replay", "replay") for graph in graphs.classes()),
        ]
        for backend in private.backends_with(private.START_GROUP, private.END_GROUP):
            methods += [(backend, private.START_GROUP, "start_batch"), (backend, private.END_GROUP, "end_group")]
        for owner, name, kind in methods:
            original = getattr(owner, name)
            wrapper = module.wrap(kind, original, name, _docstring(name, original))
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            patches.replace(owner, name, staticmethod(wrapper.__func__) if is_static else wrapper)
        recorder.journal.on_change(self._forget)
        self._graphs.on_capture.append(self._forget)
        recorder.monitor.each_tick(module.tidy)

    def _forget(self) -> None:
        self._module.forget(self._recorder.journal.writer, threading.main_thread().ident, self._recorder.guard.enabled)

    def _broke(self, error: BaseException) -> bool:
        """Say whether the error is the job's, and otherwise stop recording."""
        is_the_jobs = self._recorder.guard.recover(error)
        if self._recorder.guard.enabled and not is_the_jobs:
            self._recorder.guard.give_up(error)
        return is_the_jobs

    def _plan(self, schema: ops.OpSchema, group: Any, batched: bool, *given: Any) -> tuple[object, object, object]:
        """The plan, its encoded call, and the call that creates the group's communicator if this one does so."""
        recorder, plan = self._recorder, self._plans.get(schema, group, ops.Arguments(*given), batched)
        if plan is None:
            return None, None, None
        if plan.is_on_nccl:
            recorder.journal.follow_device()
        encoded = recorder.journal.encode(
            plan.handle.number if plan.handle else 0, plan.backend, plan.call, plan.numbered, plan.shared
        )
        connect = plans.is_first_use(plan) and recorder.journal.encode(
            plan.handle.number if plan.handle else 0, nccl.CONNECT, Call("connect"), True, True
        )
        return plan, encoded, connect or None

    def _replayed(self, graph: Any) -> list[tuple[object, object]]:
        """The plan and the encoded call of each call in a graph."""
        encode, calls = self._recorder.journal.encode, self._graphs.calls_of(graph)
        shared = graphs.shared(calls)
        return [
            (plan, encode(plan.handle.number if plan.handle else 0, plan.backend, plan.call, plan.numbered, shared))
            for plan in calls
        ]


def _docstring(name: str, original: Any) -> str:
    """`inspect` reads a built-in function's signature from its docstring."""
    if not inspect.isfunction(original):
        return original.__doc__ or ""
    parameters = [one.replace(annotation=one.empty) for one in inspect.signature(original).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}\n--\n\n{original.__doc__ or ''}"


def _is_real(tensor: torch.Tensor) -> bool:
    with private.plain_tensors():
        return not private.is_fake(tensor)
