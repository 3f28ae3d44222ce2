"""launcher.py RANKS ARGUMENT...: starts Pythons with torchrun's variables, and ends them all when one fails."""

import os
import subprocess
import sys

size, arguments = int(sys.argv[1]), sys.argv[2:]
world = {**os.environ, "WORLD_SIZE": str(size), "MASTER_PORT": str(os.getpid())}
ranks = [subprocess.Popen([sys.executable, *arguments], env={**world, "RANK": str(rank)}) for rank in range(size)]
for _ in ranks:
    if os.waitpid(-1, 0)[1]:
        for rank in ranks:
            rank.terminate()
        sys.exit(1)
