"""Groups whose NCCL communicator has failed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from rankwatch.record.groups import GroupHandle
from rankwatch.record.recorder import Recorder
from rankwatch.record.streams import Streams


class GroupFailures:
    """Polls the groups' error flags. A watchdog raises one before it aborts, so no aborted call passes for finished.

    `has_failed(group, device)` reads the flag. It raises RuntimeError or AttributeError for a backend that has none.
    """

    def __init__(self, recorder: Recorder, has_failed: Callable[[Any, Any], bool]) -> None:
        self._recorder = recorder
        self._has_failed = has_failed
        self._groups: dict[GroupHandle, tuple[weakref.ref[Any], object]] = {}
        self._failed: set[GroupHandle] = set()
        recorder.monitor.each_tick(self._poll)

    def watch(self, handle: GroupHandle | None, native: object, device: object) -> None:
        """Poll this group of the framework's, until it fails or is destroyed."""
        if handle and handle not in self._groups and handle not in self._failed:
            self._groups[handle] = (weakref.ref(native), device)

    def _poll(self) -> None:
        for handle, (reference, device) in self._groups.copy().items():
            native = reference() if self._recorder.groups.is_open(handle) else None
            with contextlib.suppress(RuntimeError, AttributeError):
                if native is not None and not self._has_failed(native, device):
                    continue
                if native is not None:
                    self._failed.add(handle)
                    Streams(self._recorder).abort(handle, failed=True)
            del self._groups[handle]
