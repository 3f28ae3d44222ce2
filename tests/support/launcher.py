"""launcher.py RANKS ARGUMENT...: starts Pythons with torchrun's variables, and ends them all when one fails."""

import os
import subprocess
import sys

size, arguments = int(sys.argv[1]), sys.argv[2:]
world = {**os.environ, "WORLD_SIZE": str(size), "MASTER_PORT": os.environ.get("MASTER_PORT", str(os.getpid()))}
here = os.environ["RANKS_HERE"].split() if "RANKS_HERE" in os.environ else map(str, range(size))
ranks = [subprocess.Popen([sys.executable, *arguments], env={**world, "RANK": rank}) for rank in here]
for _ in ranks:
    if os.waitpid(-1, 0)[1]:
        for rank in ranks:
            rank.terminate()
        sys.exit(1)
