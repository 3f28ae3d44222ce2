"""Checking torch's own schedule objects."""

import contextlib
import sys
from random import Random
from types import SimpleNamespace

import pytest
import torch
from random_schedules import mutated, placement, spelled, valid
from torch.distributed.pipelining import PipelineStage, schedules
from torch.testing._internal.distributed.fake_pg import FakeStore

from rankwatch_pipeline import BadInput, check, load, private, timeline

SINGLE = ("GPipe", "1F1B")
LOOPED = ("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")


def made(kind, ranks, microbatches, each=1, **options):
    stages = [
        SimpleNamespace(stage_index=n * ranks, num_stages=ranks * each, group_size=ranks, group_rank=0, submod=None)
        for n in range(each)
    ]
    return kind(stages[0] if issubclass(kind, schedules.PipelineScheduleSingle) else stages, microbatches, **options)


@pytest.mark.parametrize("name", SINGLE + LOOPED + V_SHAPED)
def test_built_in_schedule_passes_at_every_size_that_torch_accepts(name):
    passed = 0
    for ranks in (1, 2, 3, 4, 8):
        for microbatches in (1, 2, 3, 4, 6, 8, 9, 16):
            for each in (1,) if name in SINGLE else (2,) if name in V_SHAPED else (2, 3, 4):
                try:
                    schedule = made(getattr(schedules, f"Schedule{name}"), ranks, microbatches, each)
                except (ValueError, AssertionError):
                    continue
                for comms in (True, False):
                    result = check(load(schedule, comms=comms))
                    assert result.ok and not result.warnings, str(result)
                    assert result.schedule.has_comms == (comms and ranks > 1 and name not in SINGLE)
                    assert (result.schedule.stages, result.schedule.microbatches) == (ranks * each, microbatches)
                passed += 1
    assert passed >= 20


def test_deferred_receives_pass():
    assert check(made(schedules.ScheduleInterleaved1F1B, 4, 8, 2, defer_pp_recv=True))


def test_only_the_known_misnumbering_of_1f1b_is_forgiven():
    schedule = made(schedules.Schedule1F1B, 3, 4)
    assert load(schedule).row(2)[:3] == ("2F0", "2B0", "2F1") and timeline(schedule).peaks == (3, 2, 1)
    assert {error.code for error in check(schedule.pipeline_order).errors} == {"missing", "range"}
    del schedule.pipeline_order[2][2]
    assert not check(schedule)


def test_object_is_judged_by_what_it_would_run_and_by_its_own_sizes():
    schedule = made(schedules.ScheduleLoopedBFS, 2, 4, 2)
    row = schedule.pipeline_order_with_comms[1]
    first, second = [step for step, action in enumerate(row) if "RECV_F" in str(action)][:2]
    row.insert(first, row.pop(second))
    assert {error.code for error in check(schedule).errors} == {"pairing"}
    schedule._n_microbatches = 5
    assert "missing" in {error.code for error in check(load(schedule, comms=False)).errors}


@pytest.mark.parametrize("scale_grads", [True, False])
def test_object_that_is_to_scale_its_gradients_must_reduce_them(scale_grads):
    schedule = made(schedules.ScheduleLoopedBFS, 2, 4, 2, scale_grads=scale_grads)
    for row in schedule.pipeline_order_with_comms.values():
        row[:] = (action for action in row if "REDUCE_GRAD" not in str(action))
    result = check(schedule)
    assert (len(result.errors), len(result.warnings)) == ((4, 0) if scale_grads else (0, 4))


def test_object_must_hold_the_stages_that_its_row_runs():
    def checked(kind, held):
        stages = [PipelineStage(torch.nn.Linear(1, 1), number, 4, torch.device("cpu")) for number in held]
        return check(kind(stages, 4))

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        assert not checked(schedules.ScheduleZBVZeroBubble, [0, 3]).findings
        (error,) = checked(schedules.ScheduleZBVZeroBubble, [0, 2]).errors
        assert (error.code, error.reason) == ("placement", "stage 3 is not among those of this rank, [0, 2]")
        (warning,) = checked(schedules.ScheduleInterleaved1F1B, [2, 0]).warnings
        assert "given as [2, 0]" in warning.reason
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("form", ["compute_only", "compute_comms"])
def test_files_go_both_ways_between_torch_and_the_checker(tmp_path, form):
    schedule = made(schedules.ScheduleDualPipeV, 2, 4, 2)
    schedule._dump_csv(tmp_path / "theirs.csv", form)
    (tmp_path / "ours.csv").write_text(load(tmp_path / "theirs.csv").to_csv())
    runtime = made(schedules._PipelineScheduleRuntime, 2, 4, 2)
    runtime._load_csv(tmp_path / "ours.csv", form)
    assert load(runtime) == load(schedule) and check(runtime)


def test_torch_can_add_messages_to_what_passes_and_not_to_what_has_a_cycle(tmp_path):
    outcomes = []
    for seed in range(150):
        random = Random(seed)
        owners = placement(random, 3)
        cells = spelled(mutated(random, valid(random, owners, 3, comms=False), len(owners), 3))
        cells = [[cell for cell in row if "REDUCE" not in cell] for row in cells]
        result = check(cells, stages=len(owners), microbatches=3)
        (tmp_path / "plan.csv").write_text(result.schedule.to_csv())
        runtime = made(schedules._PipelineScheduleRuntime, 3, 3)
        runtime._num_stages = len(owners)
        if result.schedule.has_comms or {error.code for error in result.errors} - {"cycle"}:
            continue
        with contextlib.nullcontext() if result else pytest.raises(AssertionError, match="Malformed"):
            runtime._load_csv(tmp_path / "plan.csv")
            assert check(runtime), seed
        outcomes.append(result.ok)
    assert min(map(outcomes.count, (True, False))) >= 5


def test_schedule_on_the_base_classs_loop_is_checked_in_lockstep(tmp_path):
    schedule = made(schedules.PipelineScheduleMulti, 2, 1)
    with pytest.raises(BadInput, match="lists no actions"):
        check(schedule)
    (tmp_path / "plan.csv").write_text("0F0,,,0B0\n1F0,1B0\n")
    schedule._load_csv(tmp_path / "plan.csv")
    assert [error.action for error in check(schedule).errors] == ["1F0"] and check(tmp_path / "plan.csv")


@pytest.mark.parametrize("event", private.TORCH_EVENTS, ids=lambda event: f"{event[1]}.{event[2]}")
def test_torch_defines_each_function_that_is_watched(event):
    module, owner, function, _ = event
    assert callable(vars(getattr(sys.modules[module], owner) if owner else sys.modules[module])[function])
