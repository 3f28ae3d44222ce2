"""The API on NCCL, with real or simulated GPUs."""

from pathlib import Path

import pytest
import torch
from watched import KILL, assert_fault, assert_healthy, forked, unwatched, watch

JOB = Path(__file__).parent / "jobs" / "api_on_device.py"

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def command(scenario, ranks=2):
    return forked(ranks, JOB, scenario)


def test_calls_are_ordered_on_streams_and_block_the_host_only_when_asked(tmp_path):
    assert unwatched(tmp_path, command("stream_rules")).out.count("done") == 2


def test_the_same_calls_raise_no_alarm(tmp_path):
    assert_healthy(watch(tmp_path, command("stream_rules"), *KILL))


def test_abort_on_timeout_frees_a_host_that_waits_for_the_device(tmp_path):
    run = unwatched(tmp_path, command("timeout_frees_a_host_that_waits_for_the_device"))
    assert run.out.count("done") == 2 and "did not finish in 1 s" in run.warnings[0]


def test_call_that_outlasts_the_timeout_and_then_ends_costs_only_a_warning(tmp_path):
    run = unwatched(tmp_path, command("late_peer_is_no_error_once_it_has_come"))
    assert (run.out.count("done"), len(run.warnings)) == (2, 1)


def test_deadlock_is_proven_though_no_rank_is_inside_a_call(tmp_path):
    assert_fault(watch(tmp_path, command("groups_in_another_order", 3), *KILL), "deadlock", [2])
