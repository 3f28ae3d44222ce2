"""A few calls through a new build, so that one which does not fit this torch crashes here and not in a job."""

from __future__ import annotations

from contextlib import ExitStack
from types import ModuleType

import torch

from rankwatch import Call, State
from rankwatch.record import Patches
from rankwatch.record.tracking import Graphs, trial_recorder
from rankwatch_torch import private, streams
from rankwatch_torch.record.compiled import bridge
from rankwatch_torch.record.groups import Groups
from rankwatch_torch.record.plans import Plans


def run(module: ModuleType) -> None:
    """Raise unless it records three calls rightly. They are on c10d's fake backend, which opens no port."""
    with trial_recorder() as recorder, ExitStack() as undo:
        bridge.install(recorder, Plans(Groups(recorder)), Graphs(recorder, streams), Patches(), undo, module)
        group = private.silent_group(2)
        recorder.groups.bind(group, recorder.groups.enter("trial", 0, 2))
        group.allreduce([torch.ones(2)]).wait()
        group.allreduce([torch.ones(2)]).get_future()
        with recorder.claim() as records:
            group.broadcast(torch.ones(3, dtype=torch.int64), 1).wait()
        found = [(record.call, record.seq, record.state) for record in records]
        if found != [(Call("broadcast", "int64", 3, root=1), 3, State.ISSUED)]:
            raise RuntimeError(f"three calls left {found}")
