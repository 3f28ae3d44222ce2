"""A rank that `--nproc` has started."""

import sys
from pathlib import Path

from rankwatch_bench.job.launch import run_started

try:
    sys.exit(run_started(Path(sys.argv[1])))
except KeyboardInterrupt:
    sys.exit(130)
