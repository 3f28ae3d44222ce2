"""What a backend implements, and what it may use. The core checks arguments, connects lazily, times and records."""

from rankwatch.backend.interface import Backend, Connection, Declaration, Device, Offer, Place, Request, Support, Work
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
    bus_factor,
    width,
)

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
    "Connection",
    "Declaration",
    "Device",
    "Offer",
    "Place",
    "Request",
    "Support",
    "Work",
    "bus_factor",
    "width",
]
