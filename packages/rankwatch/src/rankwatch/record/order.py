"""The order in which a device runs a rank's launches. Its twin is `compiled/order.h`."""

from __future__ import annotations

from rankwatch.journal.layout import MOST_AFTER, Launch

Point = tuple[tuple[int, int], ...]
"""A point on a stream: the index and the communicator of the latest launches that its later work waits for."""

_MOST_KEPT = 4096


class StreamOrder:
    """Follows which launches each stream and each communicator waits for.

    A wait that is not known, or is forgotten, only weakens a verdict. One that does not exist could prove a false one.
    """

    def __init__(self) -> None:
        self._points: dict[int, Point] = {}
        self._last: dict[int, int] = {}
        self._events: dict[int, Point] = {}

    def launch(self, index: int, stream: int, communicator: int) -> Launch:
        """A new launch. It runs after its stream's earlier work, and after its communicator's last launch."""
        after = [earlier for earlier, other in self._points.get(stream, ()) if not other or other != communicator]
        if communicator:
            after += filter(None, [self._last.get(communicator)])
            self._last[communicator] = index
        return Launch(index, communicator, tuple(after))

    def hold(self, stream: int, launch: Launch) -> None:
        """The stream's later work waits for the launch."""
        self._merge(stream, ((launch.index, launch.communicator),))

    def record_event(self, event: int, stream: int) -> None:
        """Remember what the stream waits for now, as the event's."""
        if len(self._events) >= _MOST_KEPT:
            self._events.clear()
        self._events[event] = self._points.get(stream, ())

    def wait_event(self, event: int, stream: int) -> None:
        """Make the stream wait for all that the event does."""
        self._merge(stream, self._events.get(event, ()))

    def _merge(self, stream: int, point: Point) -> None:
        """A communicator's latest launch stands for its earlier ones."""
        latest = {entry[1] or -entry[0]: entry for entry in sorted((*self._points.get(stream, ()), *point))}
        if len(self._points) >= _MOST_KEPT:
            self._points.clear()
        self._points[stream] = tuple(sorted(latest.values(), reverse=True)[: MOST_AFTER - 1])
