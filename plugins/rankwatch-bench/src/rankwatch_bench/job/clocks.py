"""Timing calls without holding them up: stamps are taken between them, and read afterwards."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

from rankwatch.backend import Device


class Clock(Protocol):
    name: str

    def stamp(self) -> Any: ...

    def gaps(self, stamps: Sequence[Any]) -> list[float]:
        """The seconds from each stamp to the next."""


class HostClock:
    name = "host"
    stamp = staticmethod(time.perf_counter)

    def gaps(self, stamps: Sequence[float]) -> list[float]:
        return [later - earlier for earlier, later in pairwise(stamps)]


class EventClock:
    name = "events"

    def __init__(self, device: Device) -> None:
        self._device = device

    def stamp(self) -> Any:
        return self._device.event()

    def gaps(self, stamps: Sequence[Any]) -> list[float]:
        return [self._device.seconds(earlier, later) for earlier, later in pairwise(stamps)]
