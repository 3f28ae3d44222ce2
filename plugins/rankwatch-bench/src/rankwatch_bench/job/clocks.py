"""Timing calls without holding them up: stamps are taken between them, and read afterwards."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Protocol

from rankwatch.backend import Device


class Clock(Protocol):
    """What times calls, on the host or on a device."""

    name: str

    def stamp(self) -> Any:
        """Note the present point, without blocking."""

    def gaps(self, stamps: Sequence[Any]) -> list[float]:
        """The seconds from each stamp to the next."""


class HostClock:
    """The host's clock."""

    name = "host"
    stamp = staticmethod(time.perf_counter)

    def gaps(self, stamps: Sequence[float]) -> list[float]:
        return [later - earlier for earlier, later in pairwise(stamps)]


class EventClock:
    """A device's clock, read through events on the current stream."""

    name = "events"

    def __init__(self, device: Device) -> None:
        self._device = device

    def stamp(self) -> Any:
        return self._device.event()

    def gaps(self, stamps: Sequence[Any]) -> list[float]:
        return [self._device.seconds(earlier, later) for earlier, later in pairwise(stamps)]
