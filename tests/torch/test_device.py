"""The GPU path, where calls return at once: against the stand-in everywhere, and against NCCL where there is a GPU."""

from pathlib import Path

import pytest
import torch
from watched import KILL, assert_fault, assert_healthy, forked, torchrun, watch

JOB = Path(__file__).parent / "jobs" / "on_device.py"
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["standin", pytest.param("nccl", marks=[pytest.mark.gpu, NO_GPU])])
def run(request, tmp_path):
    def run(scenario, ranks, stall_after=600):
        launcher = torchrun if request.param == "nccl" else forked
        return watch(tmp_path, launcher(ranks, JOB, scenario, request.param), "--stall-after", stall_after, *KILL)

    return run


@pytest.mark.parametrize(
    "scenario",
    [
        "host_runs_far_ahead",
        "tags_are_ignored",
        "batch_receives_first",
        "batch_overtakes_a_single_message",
        "split_after_a_group_of_one",
        "one_rank_estimates_a_call",
    ],
)
@pytest.mark.sampled
def test_healthy_job_hears_nothing(run, scenario):
    assert_healthy(run(scenario, 2))


@pytest.mark.parametrize(
    ("scenario", "ranks", "cause", "culprits"),
    [
        ("extra_call", 3, "skipped", [1]),
        ("another_size", 3, "mismatch", [2]),
        ("one_replay_fewer", 3, "skipped", [1]),
        ("one_more_backward", 3, "skipped", [0]),
        ("groups_in_another_order", 3, "deadlock", [2]),
        ("both_receive_first", 2, "deadlock", [0, 1]),
        ("raises", 3, "died", [1]),
    ],
)
@pytest.mark.sampled
def test_fault_is_proven_though_no_rank_is_inside_a_call(run, scenario, ranks, cause, culprits):
    assert_fault(run(scenario, ranks), cause, culprits)


@pytest.mark.slow
def test_ranks_that_wait_for_the_device_are_not_called_stalled(run):
    assert_fault(run("asleep", 3, stall_after=8), "stalled", [1], proven=False)


def test_each_replay_counts_once_and_no_event_is_queried_during_the_capture(tmp_path):
    """The peer's plain calls are the yardstick. NCCL itself wants a call captured on all ranks or none."""
    assert_healthy(watch(tmp_path, forked(2, JOB, "only_one_rank_uses_a_graph", "standin"), *KILL))


@pytest.mark.parametrize("scenario", ["device_error_is_raised", "device_error_aborts_the_watchdog"])
def test_rank_whose_own_device_faults_is_no_victim(tmp_path, scenario):
    assert_fault(watch(tmp_path, forked(3, JOB, scenario, "standin"), *KILL), "died", [1])


def test_call_that_all_have_started_and_that_never_ends_is_a_transport_fault(tmp_path):
    run = watch(tmp_path, forked(2, JOB, "cut_link", "standin"), "--stall-after", 3, *KILL)
    assert_fault(run, "transport", [], proven=False)
