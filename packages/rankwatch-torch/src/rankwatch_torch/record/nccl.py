"""How each of torch's NCCL backends uses communicators, and how it shows that it has failed."""

from __future__ import annotations

from typing import Any

import torch

from rankwatch import Versions
from rankwatch.record.tracking import NcclTraits
from rankwatch_torch import private, streams

_FIRST, _SECOND, _SECOND_WITH_PAIRS = "ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"


def _kind(group: Any, device: torch.device) -> str:
    return type(private.backend_on(group, device)).__name__


def traits_of(group: Any, device: torch.device, *, is_eager: bool = False) -> NcclTraits:
    """What the group's backend on that device does. `is_eager` says that the job has connected it by hand."""
    kind, release, blocks = _kind(group, device), Versions.parse(torch.__version__), streams.waits_block()
    is_eager = is_eager or group.bound_device_id is not None
    if kind == _FIRST:
        return NcclTraits(is_eager and release >= (2, 9), not is_eager, False, blocks)
    if kind in (_SECOND, _SECOND_WITH_PAIRS):
        return NcclTraits(kind == _SECOND, not is_eager and release < (2, 15), True, blocks)
    return NcclTraits(waits_block=blocks)  # a fork of NCCL


def is_lazy_backend_of(group: Any, backend: object, device: object) -> bool:
    """Whether this object runs the group's calls, and would create its communicator at the first."""
    if not isinstance(device, torch.device) or not streams.is_nccl(private.backends_of(group).get(device.type, "")):
        return False
    return private.backend_on(group, device) is backend and traits_of(group, device).connects_at_first_use


def is_split(parent: Any, backend: object) -> bool:
    """Whether a new group with this `backend` argument is split off its parent's communicator."""
    device = parent.bound_device_id
    if device is None or not streams.is_nccl(own := private.backends_of(parent).get(device.type, "")):
        return False
    try:
        is_same = not backend or private.requested_backends(backend).get(device.type) == own
    except ValueError:
        return False  # the call itself is about to say so
    return is_same and _kind(parent, device) in (_FIRST, _SECOND, _SECOND_WITH_PAIRS)


def has_failed(group: Any, device: torch.device) -> bool:
    """Whether the group's error flag shows a timeout or a lost peer."""
    return private.backend_on(group, device).get_error().name in ("TIMEOUT", "COMM_ERROR")
