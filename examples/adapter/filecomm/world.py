"""The ranks of a job, and their collectives."""

import functools
import itertools
import json
import time
from pathlib import Path

middleware = []
"""Each call runs as `function(proceed, world, op, numbers)`, which must return `proceed(world, op, numbers)`."""


class World:
    """The ranks that have been given the same empty folder."""

    def __init__(self, folder, rank, size):
        self.folder, self.rank, self.size = Path(folder).resolve(), rank, size
        self._calls = itertools.count()
        self._run("init", [])

    def barrier(self):
        """Wait for every rank."""
        self._run("barrier", [])

    def all_reduce(self, numbers):
        """The sums of the ranks' numbers."""
        return list(map(sum, zip(*self._run("all_reduce", numbers), strict=True)))

    def _run(self, op, numbers):
        proceed = World._exchange
        for function in middleware:
            proceed = functools.partial(function, proceed)
        return proceed(self, op, numbers)

    def _exchange(self, op, numbers):
        call = next(self._calls)
        files = [self.folder / f"{call}-{op}-{rank}" for rank in range(self.size)]
        draft = files[self.rank].with_suffix(".new")
        draft.write_text(json.dumps(numbers))
        draft.rename(files[self.rank])
        while not all(file.exists() for file in files):
            time.sleep(0.005)
        return [json.loads(file.read_text()) for file in files]
