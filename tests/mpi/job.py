"""Two ranks that use the API on MPI."""

import os

import numpy
import pytest
from mpi4py import MPI

import rankwatch


def beside_mpi4py(world):
    """The job's own receive from anyone takes none of the messages by which members meet."""
    mine = MPI.COMM_WORLD.irecv()
    assert world.native.allreduce(1) == 2 and not mine.test()[0]
    whole = numpy.zeros((2, 3))
    whole[world.rank] = world.rank + 1
    world.all_gather(whole, whole[world.rank])
    assert whole[:, 0].tolist() == [1, 2]
    MPI.COMM_WORLD.send("hello", 1 - world.rank)
    assert mine.wait() == "hello"
    MPI.Finalize()


def bad_arrays(world):
    frozen, array = numpy.ones(4), numpy.ones(4)
    frozen.flags.writeable = False
    for call, words in (
        (lambda: world.all_reduce(frozen), "is read-only"),
        (lambda: world.all_reduce(array[::2]), "must be contiguous"),
        (lambda: world.all_reduce(array.astype(">f8")), "does not support >f8"),
        (lambda: world.all_reduce(array, "avg"), "does not support the reduce op avg"),
        (lambda: world.all_to_all(array[:], array), "overlap"),
    ):
        with pytest.raises(rankwatch.RankwatchError, match=words):
            call()
    world.broadcast(array if world.rank else frozen)


if __name__ == "__main__":
    bad_arrays(rankwatch.init("mpi").subgroup([0, 1], "arrays"))  # the world is yet to connect
    beside_mpi4py(rankwatch.init("mpi"))
    os.write(1, b"done\n")
