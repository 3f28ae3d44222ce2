"""A few of the scored jobs, where a copy of them lies beside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


@pytest.mark.skipif(not (SHARED / "hangs" / "torch").is_dir(), reason="needs ../shared")
@pytest.mark.slow
def test_scorer_accepts_the_verdicts():
    cases = ["ddp_unused_param", "dtensor_rank0_full", "late_after_5000"]
    command = [sys.executable, SHARED / "tools" / "score.py", SHARED / "hangs" / "torch", *cases]
    assert subprocess.run(command, timeout=500, check=False).returncode == 0
