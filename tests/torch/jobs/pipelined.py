"""pipelined.py SCENARIO [SCHEDULE [ARGUMENT...]]: real pipelines, healthy or with one fault."""

import contextlib
import ctypes
import hashlib
import json
import os
import signal
import sys
import time
from random import Random
from unittest import mock

import random_schedules as generated
import torch
import torch.distributed as dist
from pipelines import own_position, tell
from scenario import play
from torch import nn
from torch.distributed.pipelining import PipelineStage, schedules

from rankwatch_pipeline import check

BUILT_IN = ("GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV")
MICROBATCHES = 6
WIDTH = 4


def raises():
    raise ValueError("a bad sample")  # !


def sleeps():
    time.sleep(600)  # !


def stops():
    os.kill(os.getpid(), signal.SIGSTOP)  # !


def holds_the_gil():
    ctypes.PyDLL(None).sleep(600)  # !


def is_killed():
    signal.raise_signal(signal.SIGKILL)


class Trap:
    """It springs where the data say: each sample's first number is its microbatch, whatever the schedule's order."""

    def __init__(self, deed=None, where="", stage=0, microbatch=0):
        self.deed, self.place, self.is_armed = deed, (where, int(stage), int(microbatch)), False

    def __call__(self, where, stage, batch):
        if self.is_armed and self.place == (where, stage, int(batch.detach()[0, 0])):
            self.deed()


class Audit:
    def __init__(self, rank):
        self.rank, self.entries, self.is_armed = rank, [], False

    def __call__(self, where, stage, batch):
        if self.is_armed:
            self.entries.append([where, stage, int(batch.detach()[0, 0]), own_position(self.rank)])


class Layer(nn.Module):
    def __init__(self, stage, trap):
        super().__init__()
        torch.manual_seed(stage)
        self.linear, self.stage, self.trap = nn.Linear(WIDTH, WIDTH - 1), stage, trap

    def forward(self, batch):
        self.trap("forward", self.stage, batch)
        output = self.linear(batch).tanh()
        if output.requires_grad:
            output.register_hook(lambda _: self.trap("backward", self.stage, batch))
        return torch.cat([batch[:, :1], output], dim=1)


class Pipeline:
    def __init__(self, name, trap=None, *, group=None, microbatches=MICROBATCHES, held=None, count=None):
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        self.trap = trap or Trap()
        self.batch = torch.arange(float(microbatches)).repeat_interleave(2)[:, None].repeat(1, WIDTH)
        is_single = name in BUILT_IN[:2]
        held = held or ([rank] if is_single else [rank, 2 * size - 1 - rank if "V" in name else size + rank])
        self.count = count or size * len(held)
        cpu = torch.device("cpu")
        self.stages = [PipelineStage(Layer(n, self.trap), n, self.count, cpu, group=group) for n in held]
        kind = getattr(schedules, name, None) or getattr(schedules, f"Schedule{name}")
        self.schedule = kind(self.stages[0] if is_single else self.stages, microbatches, loss_fn=self.loss)

    def loss(self, output, target):
        self.trap("loss", self.count - 1, output)
        return nn.functional.mse_loss(output, target)

    def step(self, method="step"):
        first, last = (any(getattr(stage, end) for stage in self.stages) for end in ("is_first", "is_last"))
        getattr(self.schedule, method)(*[self.batch] * first, target=self.batch if last else None)

    def fail(self):
        self.step()
        self.trap.is_armed = True
        self.step()

    def digest(self):
        gradients = [p.grad.tolist() for stage in self.stages for p in stage.submod.parameters()]
        return hashlib.sha256(json.dumps(gradients).encode()).hexdigest()[:12]


def trapped(rank):
    Pipeline(sys.argv[2], Trap(globals()[sys.argv[3]], *sys.argv[4:])).fail()


def healthy(rank):
    """From inside every forward, backward and loss it tells what the data say, and what a watcher would."""
    for name in BUILT_IN:
        audit = Audit(rank)
        pipeline = Pipeline(name, audit)
        pipeline.step()
        if "V" not in name:  # torch's eval() raises where two neighbouring stages share a rank
            pipeline.step("eval")
            pipeline.step()
        audit.is_armed = "RANKWATCH_SPOOL" in os.environ
        pipeline.step()
        tell(schedule=name, rank=rank, digest=pipeline.digest(), audit=audit.entries)


def slow_stages(rank):
    """An iteration takes much longer than --stall-after, and no action does."""
    Pipeline(sys.argv[2], lambda where, *_: time.sleep(0.4 * (where == "forward"))).step()
    dist.barrier()


def even_stages(rank):
    """The first stage always ends last, and so is the last to report the loss."""
    pipeline = Pipeline("1F1B", lambda where, *_: time.sleep(0.02 * (where != "loss")), microbatches=3)
    for _ in range(15):
        pipeline.step()
        dist.all_reduce(torch.ones(1))


def slow_weights(rank):
    """Rank 0 ends with weight backwards, which send nothing, while the others wait for it in the barrier."""
    pipeline = from_rows(
        [
            [f"{r}{kind}{n}" for kind in kinds for n in range(MICROBATCHES)]
            for r, kinds in enumerate(("FIW", "FB", "FB"))
        ]
    )
    pipeline.step()
    if rank == 0:
        pipeline.stages[0].submod.linear.weight.register_hook(lambda _: time.sleep(0.7))
    pipeline.step()
    dist.barrier()


def from_rows(rows, form="compute_only", name="_PipelineScheduleRuntime", trap=None, microbatches=MICROBATCHES):
    path = f"schedule-{dist.get_rank()}.csv"
    with open(path, "w") as file:
        file.writelines(",".join(row) + "\n" for row in rows)
    held = [sorted({int(cell.lstrip("(")[0]) for cell in row if cell}) for row in rows]
    count = sum(map(len, held))
    pipeline = Pipeline(name, trap, microbatches=microbatches, held=held[dist.get_rank()], count=count)
    pipeline.schedule._load_csv(path, form)
    return pipeline


def deadlocking_file(rank):
    rows = [
        "0F0,0SEND_F0,0RECV_B0,0B0,0F1,0SEND_F1,0RECV_B1,0B1",
        "1RECV_F0,1F0,1SEND_F0,1RECV_F1,1F1,1SEND_F1,1RECV_B0,1B0,1SEND_B0,1RECV_B1,1B1,1SEND_B1",
        "2RECV_F0,2F0,2B0,2SEND_B0,2RECV_F1,2F1,2B1,2SEND_B1",
    ]
    from_rows([row.split(",") for row in rows], "compute_comms", microbatches=2).step()


def lockstep(rank):
    rows = ["0F0,0F1,,,,,0B0,0B1", ",1F0,1F1,,,1B0,1B1", ",,2F0,2F1,2B0,2B1"]
    trap = Trap(raises, "backward", 1, 1)
    from_rows([row.split(",") for row in rows], name="PipelineScheduleMulti", trap=trap, microbatches=2).fail()


def fewer_microbatches(rank):
    Pipeline("GPipe", microbatches=MICROBATCHES - (rank == 1)).step()
    dist.barrier()


def raises_in_shape_inference(rank):
    pipeline = Pipeline("1F1B")
    pipeline.stages[0].submod.register_forward_pre_hook(lambda *_: raises() if rank == 1 else None)
    pipeline.step()


def stalls_between_steps(rank):
    pipeline = Pipeline("1F1B")
    pipeline.step()
    if rank == 0:
        sleeps()
    pipeline.step()


def fails_after_the_pipeline(rank):
    Pipeline("1F1B").step()
    dist.barrier()
    if rank == 1:
        raises()
    dist.barrier()


def second_replica(rank):
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    Pipeline("Interleaved1F1B", Trap(raises, "forward", 3 if rank == 3 else -1, 4), group=groups[rank % 2]).fail()
    dist.barrier()


def random_files(rank):
    """Whatever the checker passes must give the gradients of the model in one piece."""
    for seed in range(24):
        random, microbatches, comms = Random(seed), 3, bool(seed % 2)
        owners = generated.placement(random, 3)
        rows = generated.valid(random, owners, microbatches, comms)
        for _ in range(60):
            changed = generated.mutated(random, rows, len(owners), microbatches)
            rows = changed if check(generated.spelled(changed), stages=len(owners), microbatches=microbatches) else rows
        cells = [[c for c in row if c and (comms or "REDUCE" not in c)] for row in generated.spelled(rows)]
        pipeline = from_rows(cells, "compute_comms" if comms else "compute_only", microbatches=microbatches)
        pipeline.schedule.scale_grads = False
        pipeline.step()
        whole = nn.Sequential(*(Layer(stage, Trap()) for stage in range(len(owners))))
        for part in pipeline.batch.chunk(microbatches):
            nn.functional.mse_loss(whole(part), part).backward()
        for stage in pipeline.stages:
            torch.testing.assert_close(stage.submod.linear.weight.grad, whole[stage.stage_index].linear.weight.grad)
        tell(rank=rank, seed=seed)


def compiles_around_the_step(rank):
    graphs = []

    def backend(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    for name in ("1F1B", "Interleaved1F1B"):
        pipeline = Pipeline(name)
        for stage in pipeline.stages:
            stage.submod.forward = lambda batch, layer=stage.submod: layer.linear(batch).sum() + batch
        pipeline.step()
        torch.compile(pipeline.step, backend=backend)()
        torch.compiler.reset()
        data = ([pipeline.batch], None) if rank == 0 else ([], pipeline.batch)
        torch.compile(pipeline.schedule.step, backend=backend)(*data[0], target=data[1])
        tell(schedule=name, rank=rank, digest=[pipeline.digest(), list(graphs)])


def catches_and_stalls(rank):
    pipeline = Pipeline("1F1B")
    pipeline.step()
    pipeline.schedule._step_microbatches = lambda *_, **__: raises()
    with contextlib.suppress(ValueError):
        pipeline.step()
    if rank == 1:
        sleeps()
    dist.barrier()


def stalls_in_evaluation(rank):
    pipeline = Pipeline("1F1B", Trap(sleeps, "forward", 1, 3))
    pipeline.step()
    pipeline.trap.is_armed = True
    pipeline.step("eval")
    dist.barrier()


def defeats_the_plugin(rank):
    pipeline = Pipeline("1F1B")
    if sys.argv[2] == "unreadable":
        del pipeline.schedule.pipeline_order
    elif "RANKWATCH_SPOOL" in os.environ:
        mock.patch("rankwatch_pipeline.follow.progress.Progress.move", lambda *_: 1 / 0).start()
    pipeline.step()
    tell(rank=rank, digest=pipeline.digest())


if __name__ == "__main__":
    play(globals())
