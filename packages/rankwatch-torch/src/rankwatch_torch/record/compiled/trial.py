"""A few calls through a new build, so that one which does not fit this torch crashes here and not in a job."""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack
from types import ModuleType

import torch

from rankwatch import Call, State
from rankwatch.record import Patches, Recorder
from rankwatch_torch import private
from rankwatch_torch.record.groups import Groups
from rankwatch_torch.record.install import Calls


def run(module: ModuleType) -> None:
    """On c10d's fake backend, which opens no port."""
    os.environ["RANKWATCH_RECORDER"] = "compiled"
    with tempfile.TemporaryDirectory() as folder, ExitStack() as undo:
        recorder = Recorder(folder)
        undo.callback(recorder.monitor.stop)
        Calls(recorder, Groups(recorder), Patches(), undo).install(module)
        group = private.silent_group(2)
        recorder.groups.bind(group, recorder.groups.enter("trial", 0, 2))
        group.allreduce([torch.ones(2)]).wait()
        group.allreduce([torch.ones(2)]).get_future()
        with recorder.claim() as records:
            group.broadcast(torch.ones(3, dtype=torch.int64), 1).wait()
        found = [(record.call, record.seq, record.state) for record in records]
        if not recorder.guard.enabled or found != [(Call("broadcast", "int64", 3, root=1), 3, State.ISSUED)]:
            raise RuntimeError(f"three calls left {found}")
