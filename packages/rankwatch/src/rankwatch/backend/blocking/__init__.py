"""Asynchronous calls, timeouts and aborts for a library whose calls block, cannot be ended, and pair by count alone.

Calls run on threads, and none is entered before every member has said on a plain socket that it makes the same one.
"""

from rankwatch.backend.blocking.connection import BlockingConnection
from rankwatch.backend.blocking.control import ControlChannel, ControlServer
from rankwatch.backend.blocking.pool import Pool, Pooled

__all__ = ["BlockingConnection", "ControlChannel", "ControlServer", "Pool", "Pooled"]
