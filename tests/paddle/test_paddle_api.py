"""The collectives API on Paddle's gloo, beyond what the conformance kit asks of every backend."""

import functools

import paddle
import pytest
from paddles import JOBS, ON_GLOO, forked, launched
from watched import (
    API_JOB,
    KILL,
    assert_fault,
    assert_healthy,
    assert_same_numbers_and_no_other_framework,
    unwatched,
    watch,
)

import rankwatch
from rankwatch.frameworks import rank_variables


@pytest.mark.parametrize(
    "scenarios", [["joins_the_users_world"], ["native_works_in_data_parallel", "steps_round_gloos_traps"]], ids="+".join
)
def test_api_beside_paddles_own(tmp_path, scenarios):
    run = watch(tmp_path, forked(3, JOBS / "api.py", *scenarios), *KILL)
    assert_healthy(run)
    assert run.out.count("done") == 3 * len(scenarios)


def test_call_fails_at_once_if_its_peers_have_aborted_theirs(tmp_path):
    run = unwatched(tmp_path, forked(3, JOBS / "api.py", "comes_after_its_peers_gave_up"))
    assert (run.status, run.out.count("done")) == (0, 3)


def test_signals_that_the_job_handles_do_not_disturb_connecting(tmp_path):
    run = unwatched(tmp_path, forked(3, JOBS / "api.py", "connects_amid_handled_signals"))
    assert (run.status, run.out.count("done")) == (0, 3)


@pytest.mark.slow
def test_call_may_wait_longer_than_gloo_does(tmp_path):
    assert_healthy(watch(tmp_path, forked(2, JOBS / "api.py", "outwaits_gloos_timeout"), *KILL))


def test_one_script_on_every_backend(tmp_path):
    assert_same_numbers_and_no_other_framework(tmp_path, functools.partial(forked, 3), "paddle")


def test_overlapping_groups_connect_under_paddles_launcher(tmp_path):
    assert_healthy(watch(tmp_path, launched(3, API_JOB, "paddle", "healthy"), *KILL, env=ON_GLOO))


@pytest.mark.parametrize(
    ("scenario", "cause", "culprits"), [("skips", "skipped", [1]), ("all_receive_first", "deadlock", [0, 1, 2])]
)
def test_fault_is_proven(tmp_path, scenario, cause, culprits):
    assert_fault(watch(tmp_path, forked(3, API_JOB, "paddle", scenario), *KILL), cause, culprits)


def test_timeout_carries_the_verdict_of_an_attached_watcher(tmp_path):
    run = watch(tmp_path, forked(3, API_JOB, "paddle", "times_out"), watcher=None, env={"ATTACH": '{"dir": "run"}'})
    assert run.told[0]["verdict"] == ["stalled", [1]]
    assert_fault(run, "stalled", [1], proven=False)


@pytest.fixture
def launch(monkeypatch):
    """Rank 1 of three whose peers do not exist, so that anything sent would hang."""
    for name, value in rank_variables(1, 3, 1).items():
        monkeypatch.setenv(name, value)
    return monkeypatch


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: paddle.ones([2]).numpy(), rankwatch.InvalidArgument, "takes a paddle.Tensor, not numpy.ndarray"),
        (lambda: paddle.ones([2, 3]).T, rankwatch.InvalidArgument, r"shape \(3, 2\) has strides \[1, 3\]"),
        (lambda: paddle.ones([2]).to_sparse_coo(1), rankwatch.InvalidArgument, "is sparse or distributed"),
        (lambda: paddle.ones([2], "bool"), rankwatch.Unsupported, "bool"),
    ],
)
def test_bad_tensor_is_refused_before_anything_connects(launch, make, kind, words):
    with rankwatch.init("paddle", timeout=1) as world:
        with pytest.raises(kind, match=words):
            world.all_reduce(make())
        assert not world.connected


@pytest.mark.parametrize("name", ["PADDLE_TRAINER_ID", "PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT"])
def test_bad_launch_is_named(launch, name):
    launch.delenv(name)
    with pytest.raises(rankwatch.LaunchError, match=f"{name} .*paddle.distributed.launch"):
        rankwatch.init("paddle")
