"""What a backend implements, and what it may use. The core checks arguments, connects lazily, times and records."""

from rankwatch.backend.failures import as_comm_error, not_a_tensor, type_name
from rankwatch.backend.interface import Backend, Connection, Declaration, Device, Offer, Place, Request, Support, Work
from rankwatch.backend.store import Store, StoreBackend
from rankwatch.backend.work import BlockingWork
from rankwatch.interrupts import ignoring, raised_by_signal_handler, uninterrupted
from rankwatch.ops import (
    COLLECTIVES,
    COMPLEX,
    DTYPES,
    FLOATS,
    IN_PARTS,
    IN_PLACE,
    INTEGERS,
    OPS,
    REDUCE_OPS,
    REDUCING,
    ROOTED,
    arithmetic_reductions,
    bus_factor,
    width,
)
from rankwatch.threads import StartLocks

__all__ = [
    "COLLECTIVES",
    "COMPLEX",
    "DTYPES",
    "FLOATS",
    "INTEGERS",
    "IN_PARTS",
    "IN_PLACE",
    "OPS",
    "REDUCE_OPS",
    "REDUCING",
    "ROOTED",
    "Backend",
    "BlockingWork",
    "Connection",
    "Declaration",
    "Device",
    "Offer",
    "Place",
    "Request",
    "StartLocks",
    "Store",
    "StoreBackend",
    "Support",
    "Work",
    "arithmetic_reductions",
    "as_comm_error",
    "bus_factor",
    "ignoring",
    "not_a_tensor",
    "raised_by_signal_handler",
    "type_name",
    "uninterrupted",
    "width",
]
