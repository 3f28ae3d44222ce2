"""Verdicts on NCCL, where calls return at once. The GPUs are real or simulated."""

import os
from pathlib import Path

import pytest
import torch
from watched import KILL, assert_fault, assert_healthy, forked, real

JOB = Path(__file__).parent / "jobs" / "on_device.py"
SIMULATED_FAULTS = {"nccl_is_out_of_memory", "cut_link"}
HEALTHY = pytest.mark.real_job("a false alarm may come at any moment, and stored evidence holds the last one only")

REAL_JOBS_NEED = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture
def run(judged, request):
    is_real = request.node.callspec.params["judged"] == "real"

    def run(scenario, ranks, stall_after=600, **env):
        if scenario in SIMULATED_FAULTS and is_real and "SIMGPU" not in os.environ:
            pytest.skip("needs the simulator")
        return judged(forked(ranks, JOB, scenario), "--stall-after", stall_after, *KILL, env=env)

    return run


@HEALTHY
def test_healthy_job_hears_nothing(run, each_recorder):
    assert_healthy(run("healthy", 2))


@HEALTHY
def test_group_that_is_split_from_the_world_is_healthy(run):
    assert_healthy(run("eager_split_after_a_group_of_one", 2))


@pytest.mark.real_job("calls are timed on the device")
def test_slow_device_is_a_straggler_though_its_host_is_on_time(run):
    found = run("slow_device", 3)
    assert found.verdict["cause"] == "none" and not (found.is_real and found.status)
    assert [straggler["rank"] for straggler in found.verdict["stragglers"]] == [1]


@pytest.mark.parametrize(
    ("scenario", "ranks", "cause", "culprits"),
    [
        ("extra_call", 3, "skipped", [1]),
        ("another_size", 3, "mismatch", [2]),
        ("one_replay_fewer", 3, "skipped", [1]),
        ("one_more_backward", 3, "skipped", [0]),
        ("groups_in_another_order", 3, "deadlock", [2]),
        real("groups_in_another_order_through_a_stream_wait", 3, "deadlock", [2], reason="stream waits are recorded"),
        real("groups_in_another_order_at_first_use", 3, "deadlock", [2], reason="ranks wait for a communicator"),
        real("graphs_in_another_order", 3, "deadlock", [2], reason="replays are recorded"),
        real("call_before_the_backward_of_ddp", 3, "deadlock", [2], reason="DDP waits through futures"),
        ("call_before_the_backward_of_ddp_with_a_hook", 3, "deadlock", [2]),
        real("call_before_the_backward_of_fsdp", 3, "deadlock", [2], reason="FSDP2 waits through events"),
        ("both_receive_first", 2, "deadlock", [0, 1]),
        ("raises", 3, "died", [1]),
        ("device_error_is_raised", 3, "died", [1]),
        real("device_error_ends_the_watchdog", 3, "died", [1], reason="a death in a C++ thread"),
        ("nccl_is_out_of_memory", 3, "died", [1]),
    ],
)
def test_fault_is_proven_though_no_rank_is_inside_a_call(run, scenario, ranks, cause, culprits):
    assert_fault(run(scenario, ranks), cause, culprits)


@pytest.mark.real_job("the Python recorder follows streams by its own code")
def test_python_recorder_proves_a_deadlock_of_streams(run):
    found = run("groups_in_another_order_through_a_stream_wait", 3, RANKWATCH_RECORDER="python")
    assert_fault(found, "deadlock", [2])


def test_call_that_goes_to_gloo_on_one_rank_is_a_mismatch(run):
    assert_fault(run("another_device", 3, stall_after=4), "mismatch", [2], proven=False)


def test_batch_that_waits_to_connect_holds_back_its_other_messages(run):
    assert_fault(run("batch_to_a_new_and_wrong_peer", 3, stall_after=4), "deadlock", [0, 1], proven=False)


@pytest.mark.parametrize(
    "scenario",
    [
        real("asleep_while_its_peers_hold_the_gil", reason="polling takes no GIL"),
        "asleep_in_a_capture",
        real("kernel_never_ends", reason="the start of a call is seen"),
    ],
)
def test_ranks_that_wait_for_the_device_are_not_called_stalled(run, scenario):
    assert_fault(run(scenario, 3, stall_after=4), "stalled", [1], proven=False)


@pytest.mark.parametrize(
    "env",
    [
        {"TORCH_NCCL_BLOCKING_WAIT": "1"},
        real({"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10"}, reason="an aborted call is not a finished one"),
    ],
    ids=["wait", "watchdog"],
)
def test_victims_that_time_out_first_still_give_the_culprit(run, env):
    assert_fault(run("asleep_before_a_wait", 3, GROUP_TIMEOUT="5", **env), "stalled", [1], proven=False)


def test_call_that_all_have_started_and_that_never_ends_is_a_transport_fault(run):
    assert_fault(run("cut_link", 2, stall_after=3), "transport", [], proven=False)
