"""`rankwatch bench` and `rankwatch replay` on Paddle."""

import pytest
from commands import TRACES, assert_all_right, command, needs_traces
from paddles import NO_GPU

from rankwatch_bench.collectives import COLLECTIVES


@pytest.mark.parametrize(
    "kinds",
    [
        "--nproc 2 -d float,half -o sum,max",
        pytest.param("--nproc 4 --group-size 4,2 --strided --group 1-3 -r 1 -d all -o all", marks=pytest.mark.slow),
    ],
)
def test_every_collective_is_right_on_gloo(tmp_path, kinds):
    flags = f"--backend paddle --device cpu --collective all -b 1K -e 1K -n 2 -w 0 {kinds}"
    assert_all_right(command(tmp_path, "bench", flags), COLLECTIVES)


@needs_traces
def test_a_torch_trace_replays(tmp_path):
    flags = f"--trace-path {TRACES}/gloo_allops_3rank --backend paddle --device cpu --nproc 3 -n 1"
    run = command(tmp_path, "replay", flags)
    assert (run.status, sum(run.json["replayed"].values()), len(run.json["groups"])) == (0, 18, 3)


@pytest.mark.gpu
@NO_GPU
def test_collectives_are_right_on_nccl(tmp_path):
    run = command(tmp_path, "bench", "--backend paddle --nproc 1 --collective all_reduce,all_gather -e 1M -f 64")
    assert_all_right(run, ["all_reduce", "all_gather"])
    assert run.json["clock"] == "events"
