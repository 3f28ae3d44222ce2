"""`rankwatch bench` and `rankwatch replay` on torch."""

import sys
from pathlib import Path

import pytest
import torch
from commands import TRACES, assert_all_right, command, needs_traces
from watched import assert_healthy, forked, torchrun, unwatched, watch

from rankwatch_bench.collectives import COLLECTIVES
from rankwatch_bench.replay import plan

JOBS = Path(__file__).parent / "jobs"
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# NCCL refuses two ranks of one host on one GPU.
GPUS = min(torch.cuda.device_count(), 2)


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


def test_events_time_the_stream_and_not_the_host(tmp_path):
    script = (
        "import standin, torch; standin.install()\n"
        "torch.cuda.device_count, torch.cuda.set_device, torch.cuda.get_device_name = lambda: 2, int, str\n"
        "from rankwatch_torch.streams import Gpu\n"
        "gpu = Gpu(3); first = gpu.event(); standin.compute(0.2); last = gpu.event()\n"
        "print(gpu.name, last.query(), 0.19 < gpu.seconds(first, last) < 100)"
    )
    assert unwatched(tmp_path, [sys.executable, "-c", script]).out == "cuda:1 1 False True\n"


@pytest.mark.gpu
@NO_GPU
def test_every_collective_is_right_on_nccl(tmp_path):
    run = command(tmp_path, "bench", f"--backend torch --nproc {GPUS} --collective all -e 1M -f 64 -d all -o all -n 2")
    assert_all_right(run, set(COLLECTIVES) - ({"send", "sendrecv"} if GPUS == 1 else set()))
    assert run.json["clock"] == "events"


@pytest.mark.gpu
@NO_GPU
@needs_traces
def test_trace_replays_on_nccl(tmp_path):
    folder = TRACES / ("nccl_resnet_1.0.3" if GPUS == 1 else "gloo_ddp_2rank")
    run = command(tmp_path, "replay", f"--trace-path {folder} --backend torch --nproc {GPUS}")
    assert (run.status, run.json["clock"]) == (0, "events")
