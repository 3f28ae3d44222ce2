"""A backend for rankwatch on mpi4py and numpy arrays."""
