"""The simulator's injected faults and its log. Other tests would pass in vain if these did nothing."""

import os
import re
import sys
from pathlib import Path

import pytest
from watched import unwatched

JOB = Path(__file__).parent / "jobs" / "injected.py"


@pytest.mark.gpu
@pytest.mark.skipif("SIMGPU" not in os.environ, reason="needs the simulator")
def test_injected_faults_act_and_a_forked_childs_call_is_logged(tmp_path):
    run = unwatched(tmp_path, [sys.executable, JOB], env={"SIMGPU_LOG": "1"})
    assert run.status == 0 and run.out.endswith("done\n")
    assert re.findall(r"a forked child, calls (\w+)", run.err) == ["cudaStreamQuery"]
