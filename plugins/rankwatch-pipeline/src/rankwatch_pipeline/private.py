"""Every name of torch's and Paddle's that this package relies on. It imports neither."""

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

TORCH_SCHEDULES = "torch.distributed.pipelining.schedules"
TORCH_STAGES = "torch.distributed.pipelining.stage"
PADDLE_SCHEDULES = "paddle.distributed.fleet.meta_parallel.pipeline_parallel"
PADDLE_MESSAGES = "paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication"

Event = tuple[str, str, str, str]
"""A module, a class of it or none, a function, and what a call of that means."""

TORCH_EVENTS: tuple[Event, ...] = (
    (TORCH_SCHEDULES, "PipelineScheduleSingle", "step", "step"),
    (TORCH_SCHEDULES, "PipelineScheduleMulti", "step", "step"),
    (TORCH_SCHEDULES, "_PipelineSchedule", "_compute_loss", "loss"),
    (TORCH_SCHEDULES, "", "_get_profiler_function_name", "action"),
    (TORCH_STAGES, "PipelineStage", "_prepare_forward_infra", "shapes"),
    (TORCH_STAGES, "PipelineStage", "_prepare_backward_infra", "shapes"),
    (TORCH_STAGES, "_PipelineStageBase", "get_fwd_recv_ops", "forward_input"),
    (TORCH_STAGES, "_PipelineStageBase", "get_bwd_recv_ops", "backward_input"),
    (TORCH_STAGES, "_PipelineStageBase", "forward_one_chunk", "forward"),
    (TORCH_STAGES, "_PipelineStageBase", "backward_one_chunk", "backward"),
    (TORCH_STAGES, "_PipelineStageBase", "backward_weight_one_chunk", "weights"),
    (TORCH_STAGES, "_PipelineStageBase", "perform_reduce_grad", "reduce"),
)

PADDLE_EVENTS: tuple[Event, ...] = (
    (PADDLE_SCHEDULES, "PipelineParallel", "forward_backward_pipeline", "train"),
    (PADDLE_SCHEDULES, "PipelineParallelWithInterleave", "forward_backward_pipeline", "train"),
    (PADDLE_SCHEDULES, "PipelineParallelWithInterleaveFthenB", "forward_backward_pipeline", "train"),
    (PADDLE_SCHEDULES, "VPPFhenBInBalancedMemory", "forward_backward_pipeline", "train"),
    (PADDLE_SCHEDULES, "PipelineParallel", "eval_batch", "eval"),
    (PADDLE_SCHEDULES, "PipelineParallel", "_forward_step", "forward"),
    (PADDLE_SCHEDULES, "PipelineParallel", "_maybe_loss_compute", "loss"),
    (PADDLE_SCHEDULES, "PipelineParallel", "_backward_step", "backward"),
    (PADDLE_MESSAGES, "P2pHelper", "recv_forward", "forward_input"),
    (PADDLE_MESSAGES, "P2pHelper", "recv_backward", "backward_input"),
    (PADDLE_MESSAGES, "P2pHelper", "send_backward", "backward_output"),
)

NEEDED = ("forward", "backward", "weights")
"""The other events only sharpen a place, and a release that lacks their functions is followed without them."""

SCHEDULE_FILES = ("/pipelining/schedules.py", "/meta_parallel/pipeline_parallel.py")


class Loop(enum.Enum):
    """The ways in which torch runs a schedule, by the class that defines each."""

    RUNTIME = "_PipelineScheduleRuntime"
    """It goes through a list of actions, sends and receives among them."""
    LOCKSTEP = "PipelineScheduleMulti"
    """It goes through a list of computations, and after each step exchanges what the ranks have made in it."""
    SINGLE = "PipelineScheduleSingle"
    """Each subclass has a loop of its own, which its list only describes."""


def _is_a(schedule: object, name: str) -> bool:
    return any((kind.__module__, kind.__name__) == (TORCH_SCHEDULES, name) for kind in type(schedule).__mro__)


def loop_of(schedule: object) -> Loop | None:
    """How torch runs a schedule, or None for an object that is none of torch's."""
    return next((loop for loop in Loop if _is_a(schedule, loop.value)), None)


def _keeps(schedule: object, loop: Loop) -> bool:
    runs = getattr(type(schedule), "_step_microbatches", None)
    return getattr(runs, "__qualname__", "") == f"{loop.value}._step_microbatches"


def is_lockstep(schedule: object) -> bool:
    """Whether a schedule runs PipelineScheduleMulti's own loop."""
    return _keeps(schedule, Loop.LOCKSTEP)


def scales_by_action(schedule: Any) -> bool:
    """Whether its gradients are to be scaled, and nothing but a REDUCE_GRAD will do so."""
    is_plain = _keeps(schedule, Loop.RUNTIME) and hasattr(sys.modules.get(TORCH_SCHEDULES), "REDUCE_GRAD")
    is_lowered = is_plain and getattr(schedule, "pipeline_order_with_comms", None) and not customised(schedule)
    return bool(is_lowered and schedule.scale_grads and schedule._n_microbatches > 1)


def order(schedule: Any, *, comms: bool = True) -> Mapping[int, Sequence[object]]:
    """Each rank's actions, as they are run."""
    lowered = getattr(schedule, "pipeline_order_with_comms", None)
    return (comms and lowered) or schedule.pipeline_order or lowered or {}


def cells(schedule: Any, actions: Sequence[object]) -> list[str]:
    """A rank's actions as text. It corrects Schedule1F1B, which lists its last rank's forwards from 1."""
    words = ["" if action is None else str(action) for action in actions]
    if _is_a(schedule, "Schedule1F1B"):
        prefix = f"{schedule._num_stages - 1}F"
        steps = [step for step, word in enumerate(words) if word.startswith(prefix)]
        if [words[step] for step in steps] == [f"{prefix}{n + 1}" for n in range(schedule._n_microbatches)]:
            for microbatch, step in enumerate(steps):
                words[step] = f"{prefix}{microbatch}"
    return words


def sizes(schedule: Any) -> tuple[int | None, int | None, int]:
    """Its stages, microbatches and ranks, as far as it says."""
    stages, microbatches = (getattr(schedule, name, None) for name in ("_num_stages", "_n_microbatches"))
    return stages, microbatches, getattr(schedule, "pp_group_size", 0)


def row_and_ranks(schedule: Any) -> tuple[int, Sequence[int]]:
    """This rank's row of the schedule, and the global ranks of its pipeline."""
    is_single = _is_a(schedule, Loop.SINGLE.value)
    stage = schedule._stage if is_single else schedule._stages[0]
    distributed = sys.modules["torch.distributed"]
    ranks = distributed.get_process_group_ranks(stage.group or distributed.group.WORLD)
    return stage.stage_index if is_single else schedule.rank, ranks


def held(schedule: Any) -> tuple[int, tuple[int, ...]] | None:
    """A schedule's rank and its stages. None for stand-ins of stages, whose numbers mean nothing."""
    stages = getattr(schedule, "_stages", ())
    real = tuple(getattr(sys.modules.get(TORCH_STAGES), name, ()) for name in ("PipelineStage", "_PipelineStage"))
    if stages and all(isinstance(stage, real) for stage in stages):
        return schedule.rank, tuple(stage.stage_index for stage in stages)
    return None


def has_backward(schedule: Any) -> bool:
    """Whether a schedule runs backwards, which takes a loss function."""
    return bool(schedule._has_backward)


def customised(schedule: Any) -> set[str]:
    """The kinds for which the job has registered a function of its own."""
    return set(getattr(schedule, "_comp_type_to_function_map", ()))


def first_part(action: Any) -> tuple[str, int, int | None]:
    """Its kind, stage and microbatch; of an overlap, those that run first."""
    part = action.sub_actions[0] if action.sub_actions else action
    return part.computation_type, part.stage_index, part.microbatch_index


def hide_from_compiler(function: Any, *, and_callees: bool) -> None:
    """Keep torch.compile from tracing into a function, and from compiling it when it is called."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if and_callees else usual))
    function._torchdynamo_disable = True


class PaddleRow(NamedTuple):
    """A rank's row in a Paddle pipeline, and that pipeline's sizes."""

    row: int
    ranks: tuple[int, ...]
    stages: int
    microbatches: int
    is_plain: bool
    """It runs fleet's own 1F1B, with one stage on each rank."""


def paddle_row(model: Any) -> PaddleRow | None:
    """A rank's row in a model's pipeline. None where forwards and backwards are fused, and so pass no event."""
    if getattr(model, "overlap_schedule_mode", False):
        return None
    plain = sys.modules[PADDLE_SCHEDULES].PipelineParallel.forward_backward_pipeline
    stages = model.num_stages * (model._virtual_pp_world_size or 1)
    is_plain = type(model).forward_backward_pipeline is plain
    return PaddleRow(model.stage_id, tuple(model.pp_group.ranks), stages, model.accumulate_steps, is_plain)


def paddle_chunk(model: Any) -> int:
    """Which of its stages the rank is running."""
    return int(model._virtual_pp_rank or 0)
