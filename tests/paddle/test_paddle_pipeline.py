"""fleet's pipeline: on gloo, which runs it on two ranks only, and on more against the stand-in for NCCL."""

import sys

import pytest
from explained import assert_run_explained
from paddles import JOBS, forked
from watched import KILL, assert_fault, assert_healthy, unwatched, watch

from rankwatch_pipeline import private

JOB = JOBS / "pipelined.py"
STANDIN = {"GPU": "standin"}
slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("schedule", "ranks", "chunks", "microbatches", "env"),
    [
        ("PipelineParallel", 2, 1, 4, {}),
        ("PipelineParallel", 3, 1, 2, STANDIN),
        ("PipelineParallelWithInterleave", 3, 2, 6, STANDIN),
        ("PipelineParallelWithInterleaveFthenB", 3, 2, 3, STANDIN),
    ],
)
def test_journal_shows_the_true_stage_and_microbatch_throughout(tmp_path, schedule, ranks, chunks, microbatches, env):
    run = watch(tmp_path, forked(ranks, JOB, chunks, microbatches), *KILL, env=env)
    assert_healthy(run)
    assert [told["schedule"] for told in run.told] == [schedule] * ranks
    expected = {"forward": ["running", "F"], "loss": ["loss", "F"], "backward": ["running", "B"]}
    for told in run.told:
        assert len(told["audit"]) >= 3 * chunks * microbatches
        for where, stage, microbatch, (*seen, cell) in told["audit"]:
            assert seen == [*expected[where], stage, microbatch]
            assert cell == (f"{stage}{seen[1]}{microbatch}" if chunks == 1 else None)


@slow
def test_watching_changes_no_loss(tmp_path):
    plain = {told["rank"]: told["loss"] for told in unwatched(tmp_path, forked(2, JOB, 1, 4)).told}
    assert {told["rank"]: told["loss"] for told in watch(tmp_path, forked(2, JOB, 1, 4)).told} == plain
    assert len(plain) == 2


def test_paddle_defines_each_function_that_is_watched():
    for module, owner, function, _ in private.PADDLE_EVENTS:
        assert callable(vars(getattr(sys.modules[module], owner))[function])


@pytest.mark.real_job("fleet's schedule is followed")
def test_stage_that_raises_is_named(judged):
    run = judged(forked(2, JOB, 1, 4, "raises", "forward", 1, 2), *KILL)
    assert_fault(run, "died", [1])
    assert_run_explained(run, schedule="PipelineParallel", stage=1, microbatch=2, step=4, raised=True)


def test_stage_that_stalls_is_named(judged):
    run = judged(forked(2, JOB, 1, 4, "sleeps", "backward", 0, 1), "--stall-after", 3, *KILL)
    assert_fault(run, "stalled", [0], proven=False)
    assert_run_explained(run, action="0B1", step=4, state="running")


def test_virtual_stage_that_stalls_is_named_though_no_plan_is_known(judged):
    command = forked(3, JOB, 2, 6, "sleeps", "forward", 4, 3)
    run = judged(command, "--stall-after", 3, *KILL, env=STANDIN)
    assert_fault(run, "stalled", [1], proven=False)
    assert_run_explained(run, stages=6, stage=4, microbatch=3, step=None)
