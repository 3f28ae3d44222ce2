"""What both recorders write of NCCL's calls, and that the job cannot tell. The GPUs are real or simulated."""

import os
import re
from pathlib import Path

import pytest
import torch
from watched import assert_healthy, forked, tasks_of, watch

from rankwatch import State

JOB = Path(__file__).parent / "jobs" / "recorded_on_device.py"

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_each_call_says_which_launches_it_comes_after(tmp_path, each_recorder):
    run = watch(tmp_path, forked(2, JOB, "waits_between_streams"))
    assert_healthy(run)
    tasks = {task.index: task for task in tasks_of(run, rank=0) if task.count > 10}

    def before(task):
        direct = [tasks[index] for index in task.after if index in tasks]
        return {one.count for one in direct}.union(*map(before, direct))

    assert {task.count: before(task) for task in tasks.values()} == {
        11: set(),
        12: {11},
        13: set(),
        14: {11, 12, 13},
        **{count: {11, 12, 13, 14} for count in (15, 16)},
        **{count: {11, 12, 13, 14, 15} for count in (17, 18)},
    }
    assert {task.count: tasks[task.launch].count for task in tasks.values() if task.launch} == {16: 15, 18: 17}
    assert all(task.state is State.FINISHED and task.holds_stream and not task.queued for task in tasks.values())


def test_known_calls_run_no_python_of_the_compiled_recorder(tmp_path, built):
    run = watch(tmp_path, forked(2, JOB, "no_python_runs"), env={"RANKWATCH_RECORDER": "compiled"})
    assert_healthy(run)
    assert sum(task.op == "reduce_scatter" for task in tasks_of(run, rank=0)) == 8


def test_recorder_keeps_no_tensor_breaks_no_capture_and_leaves_other_devices_and_children_alone(
    tmp_path, each_recorder
):
    run = watch(tmp_path, forked(2, JOB, "harmless"), env={"SIMGPU_LOG": "1"})
    assert_healthy(run)
    assert run.out.count("done") == 2 and "a forked child" not in run.err
    if "SIMGPU" in os.environ:
        assert sorted(re.findall(r"context on device (\d)", run.err)) == ["0", "1"]


@pytest.mark.skipif("SIMGPU" not in os.environ, reason="needs the simulator")
@pytest.mark.parametrize("function", ["cudaEventRecord", "cudaEventQuery"])
def test_cuda_call_that_fails_in_the_recorder_costs_one_warning(tmp_path, each_recorder, function):
    run = watch(tmp_path, forked(2, JOB, "cuda_fails_for_the_recorder", function), "--stall-after", 1)
    assert (run.status, run.verdict["cause"], run.out.count("done")) == (0, "none", 2)
    assert len(run.warnings) == 1 and function in run.warnings[0]
