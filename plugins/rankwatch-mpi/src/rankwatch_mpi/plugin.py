"""The offer. Any Python of a watched job may load this file, and importing mpi4py.MPI would start MPI in it."""

from __future__ import annotations

from rankwatch import hookimpl
from rankwatch.backend import COMPLEX, INTEGERS, OPS, Backend, Offer, Support

RANKWATCH_API = 1

_REAL = (*INTEGERS, "float32", "float64")
_NUMBERS = (*_REAL, *COMPLEX)
_REDUCTIONS = {
    **dict.fromkeys(("sum", "product"), _NUMBERS),
    **dict.fromkeys(("min", "max"), ("bool", *_REAL)),
    **dict.fromkeys(("band", "bor", "bxor"), INTEGERS),
}
SUPPORT = Support("cpu", "mpi", OPS, ("bool", "float16", *_NUMBERS), _REDUCTIONS, tags=True)


def _load() -> Backend:
    from rankwatch_mpi.backend import MpiBackend

    return MpiBackend()


@hookimpl
def rankwatch_backend() -> Offer:
    """Offer the backend `mpi`."""
    return Offer("mpi", _load, [SUPPORT], requirement="mpi4py mpich numpy", launcher=("mpiexec", "-n", "{ranks}"))
