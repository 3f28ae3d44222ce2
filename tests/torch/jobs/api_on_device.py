"""The API's stream rules on NCCL: api_on_device.py SCENARIO..."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
from device import captured, set_up, synchronize

import rankwatch


def connected(group):
    """NCCL blocks the host while it connects: for a group's first collective, and its first batch with each peer."""
    group.connect("cuda")
    if group.size == 2:
        peer = 1 - group.rank
        group.batch([rankwatch.Recv(torch.ones(4), peer), rankwatch.Send(torch.ones(4), peer)])
    synchronize()
    return group


def until(mark):
    while not Path(mark).exists():
        time.sleep(0.01)


def is_busy():
    return not torch.cuda.current_stream().query()


def stream_rules(world):
    """Rank 1 makes each call only after rank 0 has shown that its host did not wait for it."""
    for group in (connected(world), connected(world.subgroup([0, 1], "tp"))):
        x, y = torch.ones(4), torch.ones(4)
        if group.rank == 1:
            for mark, call in (("sync", group.all_reduce), ("async", group.all_reduce)):
                until(f"{group.name}-{mark}")
                call(x)
            until(f"{group.name}-batch")
            group.batch([rankwatch.Recv(y, 0), rankwatch.Send(x, 0)])
            time.sleep(0.5)
            Path(f"{group.name}-barrier").touch()
            group.barrier()
            continue
        assert group.all_reduce(x) is None and is_busy()
        Path(f"{group.name}-sync").touch()
        synchronize()

        task = group.all_reduce(x, async_op=True)
        synchronize()  # it is not on the current stream
        with pytest.raises(rankwatch.CommTimeout):
            task.wait(timeout=0.2)
        task.wait()
        assert is_busy() and not task.poll()
        Path(f"{group.name}-async").touch()
        task.wait(timeout=60)
        assert task.poll() and x.tolist() == [4] * 4

        group.batch([rankwatch.Recv(y, 1), rankwatch.Send(x, 1)])
        assert is_busy()
        Path(f"{group.name}-batch").touch()
        group.barrier()
        assert Path(f"{group.name}-barrier").exists()
    for _ in range(300):
        world.all_reduce(x)
    x.fill_(1)
    with captured() as graph:
        world.all_reduce(x)
    for _ in range(3):
        graph.replay()
    world.all_reduce(x)
    assert x.tolist() == [16] * 4


def timeout_frees_a_host_that_waits_for_the_device(world):
    group = connected(world.subgroup([0, 1], "impatient", timeout=60, abort_on_timeout=True))
    if group.rank == 1:
        return until("freed")
    group.timeout = 1
    group.all_reduce(torch.ones(4))
    synchronize()
    with pytest.raises(rankwatch.CommTimeout, match=r"all_reduce .* did not finish in 1 s\. The group is aborted"):
        group.all_reduce(torch.ones(4))
    with pytest.raises(rankwatch.GroupClosed):
        group.all_reduce(torch.ones(4))
    return Path("freed").touch()


def late_peer_is_no_error_once_it_has_come(world):
    connected(world).timeout = 1
    time.sleep(2.5 * world.rank)
    for _ in range(2):
        world.all_reduce(torch.ones(4))
        synchronize()


def groups_in_another_order(world):
    groups = [connected(world.subgroup(range(3), name)) for name in ("dp", "tp")]
    for group in groups[::-1] if world.rank == 2 else groups:
        group.all_reduce(torch.ones(4))  # !
    synchronize()


if __name__ == "__main__":
    set_up()
    with rankwatch.init("torch") as world:
        for scenario in sys.argv[1:]:
            globals()[scenario](world)
            os.write(1, f"done: {scenario}\n".encode())
