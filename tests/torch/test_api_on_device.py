"""The API on NCCL, with real or simulated GPUs."""

from pathlib import Path

import pytest
import torch
from watched import KILL, assert_fault, assert_healthy, forked, unwatched, watch

JOB = Path(__file__).parent / "jobs" / "api_on_device.py"

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def unwatched_job(tmp_path_factory):
    """Three scenarios in turn in the same ranks. The last two each cause a warning, about a group of their own."""
    scenarios = (
        "stream_rules",
        "timeout_frees_a_host_that_waits_for_the_device",
        "late_peer_is_no_error_once_it_has_come",
    )
    run = unwatched(tmp_path_factory.mktemp("unwatched"), forked(2, JOB, *scenarios))
    assert run.status == 0, run.err
    return run


def test_calls_are_ordered_on_streams_and_block_the_host_only_when_asked(unwatched_job):
    assert unwatched_job.out.count("done: stream_rules") == 2


def test_the_same_calls_raise_no_alarm(tmp_path):
    assert_healthy(watch(tmp_path, forked(2, JOB, "stream_rules"), *KILL))


def test_abort_on_timeout_frees_a_host_that_waits_for_the_device(unwatched_job):
    assert unwatched_job.out.count("done: timeout_frees") == 2
    assert "on group impatient (ranks 0, 1) did not finish in 1 s" in unwatched_job.warnings[0]


def test_call_that_outlasts_the_timeout_and_then_ends_costs_only_a_warning(unwatched_job):
    assert unwatched_job.out.count("done: late_peer") == 2
    assert len([warning for warning in unwatched_job.warnings if "on group impatient" not in warning]) == 1


def test_deadlock_is_proven_though_no_rank_is_inside_a_call(tmp_path):
    assert_fault(watch(tmp_path, forked(3, JOB, "groups_in_another_order"), *KILL), "deadlock", [2])
