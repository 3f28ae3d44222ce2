"""Unmodified Paddle jobs, in real processes on gloo."""

import subprocess
import sys
from pathlib import Path

import pytest
from paddles import JOBS, ON_GLOO, forked, launched
from watched import KILL, assert_fault, assert_healthy, real, unwatched, watch

FAULTS, HEALTHY = JOBS / "faults.py", JOBS / "healthy.py"
SHARED = Path(__file__).parents[3] / "shared"


@pytest.mark.parametrize(
    ("scenario", "ranks", "cause", "culprits"),
    [
        ("no_sync_on_one_rank", 3, "skipped", [2]),
        ("gathers_objects_on_one_rank", 3, "skipped", [0]),
        ("destroys_early", 3, "skipped", [2]),
        ("fleet_rank_runs_short", 2, "skipped", [1]),
        real("only_members_make_a_group", 3, "skipped", [2], reason="new_group is followed"),
        ("another_root", 3, "mismatch", [2]),
        real("groups_in_another_order", 2, "deadlock", [0, 1], reason="a proof needs the ranks' threads"),
        real("crashes", 3, "died", [1], reason="Paddle has its own handler of signals"),
    ],
)
def test_fault_is_proven(judged, scenario, ranks, cause, culprits):
    assert_fault(judged(forked(ranks, FAULTS, scenario), *KILL), cause, culprits)


@pytest.mark.parametrize(
    "scenario",
    [
        real("sleeps_before_it_joins", reason="the others wait in init_parallel_env"),
        "loader_worker_is_stuck",
        "loader_thread_is_stuck",
    ],
)
def test_stalled(judged, scenario):
    run = judged(forked(3, FAULTS, scenario), "--stall-after", 3, *KILL)
    assert_fault(run, "stalled", [1], proven=False)


def test_example_under_paddles_launcher(tmp_path):
    run = watch(tmp_path, launched(3, JOBS.parents[2] / "examples" / "train_paddle.py"), *KILL, env=ON_GLOO)
    assert (run.status, run.verdict["cause"], run.verdict["culprits"], run.warnings) == (3, "skipped", [1], [])
    assert "loss.backward()" in run.lines[0] and not run.leftovers


def test_ranks_that_gloo_aborts_in_backward_are_victims(judged):
    assert_fault(judged(launched(3, FAULTS, "killed_while_training"), env=ON_GLOO), "died", [2])


def test_spawn(judged):
    run = judged([sys.executable, FAULTS, "raises", "spawn"], *KILL)
    assert_fault(run, "died", [1])
    assert "ValueError: a bad batch" in run.verdict["summary"]


def test_gloos_timeout_after_a_message_is_explained(judged):
    run = judged(forked(3, FAULTS, "message_puts_gloo_out_of_step"))
    assert (run.verdict["cause"], run.verdict["culprits"]) == ("transport", [])
    if run.is_real:
        assert len(run.warnings) == 1 and "Send on a group of the two ranks alone" in run.warnings[0]


def test_data_parallel_gives_the_same_bits_with_and_without(tmp_path):
    def results(run):
        return sorted(line for line in run.out.splitlines() if line.startswith("result"))

    plain = results(unwatched(tmp_path, forked(3, HEALTHY, "trains")))
    run = watch(tmp_path, forked(3, HEALTHY, "trains"), *KILL)
    assert_healthy(run)
    assert results(run) == plain and len(plain) == 3


@pytest.mark.parametrize("scenario", ["stands_in_for_backward", "compiled"])
def test_healthy_job_hears_nothing(tmp_path, scenario):
    assert_healthy(watch(tmp_path, forked(2, HEALTHY, scenario), *KILL))


def test_refused_calls_are_not_counted(tmp_path):
    run = watch(tmp_path, forked(2, HEALTHY, "refused_calls"), *KILL)
    assert_healthy(run)
    assert run.out.count("refused") == 3


def test_float16_on_gloo_gets_one_warning(tmp_path):
    run = watch(tmp_path, forked(2, HEALTHY, "reduces_float16"), *KILL)
    assert (run.status, run.verdict["cause"], len(run.warnings)) == (0, "none", 1)
    assert "wrong results when it reduces float16" in run.warnings[0]


@pytest.mark.skipif(not (SHARED / "hangs" / "paddle").is_dir(), reason="needs ../shared")
@pytest.mark.slow
def test_scorer_accepts_a_verdict():
    case = min(path.stem for path in (SHARED / "hangs" / "paddle").glob("[a-z]*.py"))
    command = [sys.executable, SHARED / "tools" / "score.py", SHARED / "hangs" / "paddle", case]
    assert subprocess.run(command, timeout=200, check=False).returncode == 0
