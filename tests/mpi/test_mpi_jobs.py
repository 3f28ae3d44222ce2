"""Jobs under mpiexec."""

import sys
from pathlib import Path

import pytest
from watched import (
    API_JOB,
    KILL,
    assert_fault,
    assert_healthy,
    assert_same_numbers_and_no_other_framework,
    unwatched,
    watch,
)

OWN_JOB = Path(__file__).with_name("job.py")


def mpiexec(*arguments, ranks=3):
    return ["mpiexec", "-n", ranks, sys.executable, *arguments]


def test_healthy_job_hears_nothing(tmp_path):
    scenarios = ("refused_calls", "polls_with_short_timeouts", "healthy")
    assert_healthy(watch(tmp_path, mpiexec(API_JOB, "mpi", *scenarios), *KILL))


@pytest.mark.parametrize(
    ("scenario", "cause", "culprits"),
    [
        ("skips", "skipped", [1]),
        ("another_reduce_op", "mismatch", [2]),
        ("all_receive_first", "deadlock", [0, 1, 2]),
        ("raises", "died", [1]),
        ("crashes", "died", [1]),
    ],
)
def test_fault_is_proven(tmp_path, scenario, cause, culprits):
    assert_fault(watch(tmp_path, mpiexec(API_JOB, "mpi", scenario), *KILL), cause, culprits)


def test_one_script_on_every_backend(tmp_path):
    assert_same_numbers_and_no_other_framework(tmp_path, mpiexec, "mpi")


def test_name_is_reused_for_other_members_and_a_conflict_is_corrected(tmp_path):
    run = unwatched(tmp_path, mpiexec(API_JOB, "mpi", "reuses_a_name_for_other_members"))
    assert run.status == 0 and sorted(told["conflict"] for told in run.told) == [0, 1, 2]


def test_rank_that_keeps_a_group_from_connecting_is_named(tmp_path):
    run = watch(tmp_path, mpiexec(API_JOB, "mpi", "sleeps_before_a_group_connects"), "--stall-after", 2, *KILL)
    assert_fault(run, "stalled", [2], proven=False)


def test_ranks_that_mpiexec_kills_after_a_timeout_are_not_blamed(tmp_path):
    assert_fault(watch(tmp_path, mpiexec(API_JOB, "mpi", "times_out")), "stalled", [1], proven=False)


def test_exception_on_one_rank_ends_the_job_with_no_watcher(tmp_path):
    run = unwatched(tmp_path, mpiexec(API_JOB, "mpi", "raises"))
    assert run.status != 0 and "ValueError: a bad batch" in run.err


def test_bad_arrays_are_refused_and_the_api_runs_beside_mpi4py(tmp_path):
    run = unwatched(tmp_path, mpiexec(OWN_JOB, ranks=2))
    assert (run.status, run.out, run.err) == (0, "done\ndone\n", "")


def test_without_mpiexec_a_process_is_a_world_of_one(tmp_path):
    program = "import rankwatch; world = rankwatch.init('mpi'); world.barrier(); print(world.rank, world.size)"
    assert unwatched(tmp_path, [sys.executable, "-c", program]).out == "0 1\n"
