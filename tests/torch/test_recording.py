"""Every way into c10d reaches the journal, the same way in both recorders, and the job cannot tell."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from watched import assert_healthy, forked, tasks_of, watch

from rankwatch import Call, State

JOB = Path(__file__).parent / "jobs" / "recorded.py"
NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.usefixtures("built")


def record(tmp_path, scenario, state=State.FINISHED):
    """Rank 1's tasks between its init and its teardown, on which both recorders must agree."""
    python, compiled = (record_with(tmp_path / choice, scenario, choice) for choice in ("python", "compiled"))
    assert list(map(timeless, python)) == list(map(timeless, compiled))
    assert state is None or all(task.state is state for task in compiled)
    return compiled


def timeless(task):
    """Whether a wait is long enough to get a site, or is noticed before a call ends, is a matter of time too."""
    return replace(task, issued_at=0, changed_at=0, awaited_at=None, thread=0, waits_at=())


def record_with(scratch, scenario, choice):
    scratch.mkdir()
    env = {"RANKWATCH_RECORDER": choice, "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # its workers would outlive the ranks
    run = watch(scratch, forked(2, JOB, scenario), env=env)
    assert_healthy(run)
    first, *tasks, last = tasks_of(run, rank=1)
    assert (first.op, last.op) == ("init", "destroy")
    assert all(str(JOB) in {frame.file for frame in task.stack} for task in tasks)
    return tasks


def test_every_op_is_recorded_with_its_arguments_and_global_ranks(tmp_path):
    tasks = record(tmp_path, "every_op")
    assert [Call(**{name: getattr(task, name) for name in Call.__slots__}) for task in tasks] == [
        Call("all_reduce", "float32", 6, "max"),
        Call("all_reduce", "float32", 4, "sum"),
        Call("reduce", "int64", 3, "product", root=1),
        Call("broadcast", "bfloat16", 4, root=1),
        *[Call("all_gather", "float32", 6)] * 2,
        Call("gather", "float32", 5, root=0),
        Call("scatter", "float32", 5, root=0),
        *[Call("reduce_scatter", "float32", 8, "sum")] * 2,
        Call("all_to_all", "float32", 6, send_splits=(2, 4), recv_splits=(4,)),
        Call("barrier"),
        Call("monitored_barrier"),
        Call("send", "float32", 7, peer=0, tag=9),
        Call("recv", "float32", 8),
        Call("send", "float32", 9, peer=0),
        Call("recv", "float32", 9, peer=0),
        Call("new_group"),
        Call("broadcast", "float32", 1, root=1),
        Call("destroy"),
    ]
    assert {task.group.members for task in tasks[-3:]} == {(1,)}


@pytest.mark.parametrize(
    ("scenario", "calls"),
    [
        ("ddp", [("broadcast", 20), ("all_reduce", 20)]),
        ("fsdp", [("all_gather", 20), ("reduce_scatter", 20)]),
        ("dtensor", [("all_gather", 6)]),
    ],
)
def test_calls_inside_a_library_are_recorded(tmp_path, scenario, calls):
    assert [(task.op, task.count) for task in record(tmp_path, scenario)][-len(calls) :] == calls


def test_compiled_graph_stays_whole_and_each_run_is_recorded_once(tmp_path):
    assert [task.reduce_op for task in record(tmp_path, "compiled")] == ["sum", "max"] * 2


@pytest.mark.parametrize(
    ("scenario", "ops"),
    [
        ("nothing_is_sent", []),
        ("forked_child", ["barrier"]),
        ("tensors_are_freed", ["all_reduce"] * 2),
        ("wrapped_names_behave", ["all_reduce"]),
        ("held_work_keeps_its_references", ["all_reduce"]),
        ("unwaited_tensors_are_freed", ["all_reduce"] * 2),
    ],
)
def test_job_sees_no_difference_and_only_real_calls_count(tmp_path, scenario, ops):
    assert [task.op for task in record(tmp_path, scenario)] == ops


def test_refused_call_raises_what_it_would_have_and_takes_no_number(tmp_path):
    found = [(task.state, task.seq) for task in record(tmp_path, "refused", state=None)]
    assert found == [(State.ABORTED, 0), (State.FINISHED, 1)]


def test_labels_subclasses_and_a_handled_exception_reach_the_record(tmp_path):
    plain, labelled, handling, subclass = record(tmp_path, "circumstances")
    assert (plain.labels, labelled.labels, handling.handling.type) == ({}, {"step": 3}, "KeyError")
    assert (subclass.count, subclass.seq) == (5, 4)


def test_plain_call_runs_no_python_of_the_compiled_recorder(tmp_path):
    assert len(record_with(tmp_path / "run", "no_python_runs", "compiled")) > 20


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=[pytest.mark.gpu, NEEDS_A_GPU])])
def test_running_job_switches_to_the_compiled_recorder_and_no_call_is_lost(tmp_path, backend):
    (tmp_path / "cache").mkdir()
    env = {"RANKWATCH_RECORDER": "auto", "RANKWATCH_CACHE": str(tmp_path / "cache"), "CXX": "false"}
    run = watch(tmp_path, forked(2, JOB.with_name("switched.py"), os.environ["RANKWATCH_CACHE"], backend), env=env)
    assert_healthy(run)
    calls = [task for task in tasks_of(run, rank=1) if task.backend == backend and task.op == "all_reduce"]
    assert len(calls) == 30 and all(task.state is State.FINISHED for task in calls[:-2])


def test_calls_that_other_threads_wait_for_are_all_seen_to_end(tmp_path, each_recorder):
    _, *tasks = record_with(tmp_path / "run", "many_in_flight_on_two_threads", each_recorder)
    assert [(task.seq, task.count, task.state) for task in tasks] == [(n, n, State.FINISHED) for n in range(1, 1301)]


def test_what_a_signal_handler_raises_inside_the_compiled_kernel_reaches_the_job(tmp_path):
    assert_healthy(watch(tmp_path, forked(2, JOB, "alarms_are_raised"), env={"RANKWATCH_RECORDER": "compiled"}))


def test_recorder_that_has_stopped_keeps_no_tensor(tmp_path, each_recorder):
    assert_healthy(watch(tmp_path, forked(2, JOB, "tensors_are_freed_once_recording_stops")))
