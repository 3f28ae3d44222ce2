"""The Paddle adapter of rankwatch."""

from rankwatch import Adapter, Versions

ADAPTER = Adapter("paddle", "paddle", (__name__,), Versions((3,), (3,), tries_newer=False), "rankwatch-paddle")
