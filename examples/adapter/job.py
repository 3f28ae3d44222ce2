"""Three ranks on filecomm, of which one makes a call too many."""

import multiprocessing
import tempfile

import filecomm


def train(folder, rank):
    world = filecomm.World(folder, rank, 3)
    for step in range(3):
        if (rank, step) == (1, 2):
            world.barrier()  # !
        world.all_reduce([1.0, 2.0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ranks = [multiprocessing.Process(target=train, args=(folder, rank)) for rank in range(3)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
