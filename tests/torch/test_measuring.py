"""`rankwatch bench` and `rankwatch replay` on torch."""

import sys
from pathlib import Path

import pytest
import torch
from commands import TRACES, assert_all_right, command, needs_traces
from device import SHARED_GPU
from watched import assert_healthy, forked, torchrun, torchrun_as_hosts, unwatched, watch

from rankwatch_bench.collectives import COLLECTIVES
from rankwatch_bench.replay import plan

JOBS = Path(__file__).parent / "jobs"
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_every_collective_is_right_on_gloo(tmp_path):
    flags = "--backend torch --device cpu --nproc 2 --collective all -b 8 -e 32K -f 4096 -n 2 -w 0"
    flags += " -d float,bfloat16 -o sum,avg"
    assert_all_right(command(tmp_path, "bench", flags), COLLECTIVES)


@pytest.mark.slow
def test_every_dtype_and_reduce_op_is_right_under_torchrun(tmp_path):
    flags = "--backend torch --device cpu --collective all -b 1K -e 1K -n 1 -w 0 -d all -o all -r 1"
    flags += " --group-size 4 --group 1,3"
    assert_all_right(command(tmp_path, "bench", flags, launcher=torchrun(4, "--no-python")), COLLECTIVES)


def test_trace_of_this_torch_and_the_journal_of_its_job_give_the_same_calls_and_replay(tmp_path):
    run = watch(tmp_path, forked(3, JOBS / "traced.py", tmp_path))
    assert_healthy(run)
    found = {}
    for kind, path in (("et", tmp_path), ("journal", run.folder)):
        source = plan.Source(kind, path)
        plan.check(traces := plan.read(source), source)
        found[kind] = [
            [
                (c.op, c.dtype, c.count, c.members, c.reduce_op, c.root, c.peer, c.send_splits, c.recv_splits)
                for c in t.calls
            ]
            for t in traces
        ]
    assert [len(calls) for calls in found["et"]] == [9, 8, 9]
    for traced, journaled in zip(found["et"], found["journal"], strict=True):
        assert traced == journaled[-len(traced) :]
    (tmp_path / "replay").mkdir()
    replay = command(
        tmp_path / "replay", "replay", f"--trace-path {tmp_path} --backend torch --device cpu --nproc 3 -n 1"
    )
    assert (replay.status, sum(replay.json["replayed"].values())) == (0, 9)


def on_two_gpu_ranks(scratch, name, flags):
    if torch.cuda.device_count() > 1:
        return command(scratch, name, f"--backend torch --nproc 2 {flags}")
    return command(scratch, name, f"--backend torch {flags}", launcher=torchrun_as_hosts(2), env=SHARED_GPU)


@pytest.mark.gpu
@NO_GPU
def test_events_time_the_stream_and_not_the_host(tmp_path):
    """A real GPU's clock may be up to twice as fast as `compute` takes it to be."""
    script = (
        "import device, rankwatch, torch\n"
        "gpu = rankwatch.init('torch').backend.take_device('cuda', torch.cuda.device_count() + 1)\n"
        "first = gpu.event(); device.compute(1); last = gpu.event()\n"
        "print(gpu.name, last.query(), 0.5 < gpu.seconds(first, last) < 100)"
    )
    run = unwatched(tmp_path, [sys.executable, "-c", script], env={"RANK": "0", "WORLD_SIZE": "1"})
    index = 1 % torch.cuda.device_count()
    assert run.out == f"cuda:{index} {torch.cuda.get_device_name(index)} False True\n"


@pytest.mark.gpu
@NO_GPU
def test_every_collective_is_right_on_nccl(tmp_path):
    run = on_two_gpu_ranks(tmp_path, "bench", "--collective all -e 1M -f 64 -d all -o all -n 2")
    assert_all_right(run, COLLECTIVES)
    assert run.json["clock"] == "events"


@pytest.mark.gpu
@NO_GPU
@needs_traces
def test_trace_replays_on_nccl(tmp_path):
    run = on_two_gpu_ranks(tmp_path, "replay", f"--trace-path {TRACES / 'gloo_ddp_2rank'}")
    assert (run.status, run.json["clock"]) == (0, "events")
