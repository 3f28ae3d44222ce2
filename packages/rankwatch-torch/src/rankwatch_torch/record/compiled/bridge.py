"""Python's side of kernels.cpp: the answers that it asks for once, and then repeats."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from rankwatch.record import Patches, Recorder
from rankwatch.record.tracking import Graphs, NativeModule
from rankwatch_torch import private, streams
from rankwatch_torch.record import ddp, intercept, ops
from rankwatch_torch.record.plans import Plans


def install(recorder: Recorder, plans: Plans, graphs: Graphs, patches: Patches, undo: ExitStack, module: Any) -> None:
    """Put the compiled kernels and wrappers in place. Python's kernels stay registered below, as one may be running."""
    native = NativeModule(module, recorder, graphs)

    def plan(schema: ops.OpSchema, group: Any, batched: bool, *given: Any) -> object:
        return native.encode(plans.get(schema, group, ops.OpArguments(*given), batched))

    answers: dict[str, Any] = {
        "plan": plan,
        "is_real": _is_real,
        "is_capturing": streams.capturing,
        "stream_number": streams.number_by_id,
        "caller": ddp.caller,
        "backward_code": private.backward_code,
    }
    native.install(answers, ops.estimating, private.hide_from_compiler)
    module.register(ops.schemas(), private.functional_ops(private.WAIT_OPS), private.functional_ops(private.BATCH_OPS))
    undo.callback(module.uninstall)
    for name in ("wait", "get_future", "is_completed"):
        native.wrap(patches, private.c10d.Work, name, name)
    for method in intercept.observed_methods():
        native.wrap(patches, *method)


def _is_real(tensor: torch.Tensor) -> bool:
    with private.plain_tensors():
        return not private.is_fake(tensor)
