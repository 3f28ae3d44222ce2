"""How each of torch's NCCL backends uses communicators, and how it shows that it has failed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from rankwatch.record import GroupHandle, Recorder, Streams
from rankwatch_torch import private, streams, versions

CONNECT = "nccl+connect"
"""The backend on which the creation of a group's communicator is counted."""

_FIRST, _SECOND, _SECOND_WITH_PAIRS = "ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy"
_FAILURES = ("TIMEOUT", "COMM_ERROR")


class Traits(NamedTuple):
    """What a group's NCCL backend does. The defaults are for a fork of NCCL, of which nothing is known."""

    shares_communicator: bool = False
    """Single messages run on the group's communicator, as batches do. Otherwise each pair of ranks has its own."""
    connects_at_first_use: bool = False
    returns_work_when_synchronous: bool = False
    splits: bool = False


def traits_of(group: Any, device: torch.device, *, is_eager: bool = False) -> Traits:
    kind, is_eager = type(private.backend_on(group, device)).__name__, is_eager or group.bound_device_id is not None
    if kind == _FIRST:
        return Traits(is_eager and versions.imported() >= (2, 9), not is_eager, False, True)
    if kind in (_SECOND, _SECOND_WITH_PAIRS):
        return Traits(kind == _SECOND, not is_eager and versions.imported() < (2, 15), True, True)
    return Traits()


def is_lazy_backend_of(group: Any, backend: object, device: object) -> bool:
    """Whether this object runs the group's calls, and would create its communicator at the first."""
    if not isinstance(device, torch.device) or not streams.is_nccl(private.backends_of(group).get(device.type, "")):
        return False
    return private.backend_on(group, device) is backend and traits_of(group, device).connects_at_first_use


def is_split(parent: Any, backends: Mapping[str, str] | None = None) -> bool:
    """Whether a new group with these backends is split off its parent's communicator, which needs all of its ranks."""
    device = parent.bound_device_id
    if device is None or not streams.is_nccl(own := private.backends_of(parent).get(device.type, "")):
        return False
    return (backends is None or backends.get(device.type) == own) and traits_of(parent, device).splits


class Failures:
    """Polls the groups' error flags. A watchdog raises one before it aborts, so no aborted call passes for finished."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._groups: dict[GroupHandle, tuple[weakref.ref[Any], torch.device]] = {}
        self._failed: set[GroupHandle] = set()

    def watch(self, handle: GroupHandle, group: Any, device: torch.device) -> None:
        if handle not in self._groups and handle not in self._failed:
            self._groups[handle] = (weakref.ref(group), device)

    def poll(self) -> None:
        for handle, (reference, device) in self._groups.copy().items():
            group = reference() if self._recorder.groups.is_open(handle) else None
            with contextlib.suppress(RuntimeError, AttributeError):  # it has no such flag
                if group is not None and private.backend_on(group, device).get_error().name not in _FAILURES:
                    continue
                if group is not None:
                    self._failed.add(handle)
                    Streams(self._recorder).abort(handle, failed=True)
            del self._groups[handle]
