"""api_job.py BACKEND SCENARIO...: three ranks that use the collectives API, on any backend."""

import json
import os
import signal
import sys
import time

import rankwatch


def ones(world, count=4):
    tensor = world.backend.allocate(count, "float32", "cpu")
    tensor += 1
    return tensor


def tell(**facts):
    os.write(1, f"@{json.dumps(facts)}\n".encode())


def warm_up(world):
    for _ in range(3):
        world.all_reduce(ones(world))


# Healthy


def healthy(world):
    """Overlapping groups that only their members declare, labels, polling, and a name that is used again."""
    pairs = [pair for pair in ([0, 1], [1, 2], [0, 2]) if world.rank in pair]
    groups = {str(pair): world.subgroup(pair) for pair in (pairs[::-1] if world.rank % 2 else pairs)}
    for step in range(3):
        rankwatch.label(step=step)
        for pair in pairs:
            groups[str(pair)].all_reduce(tensor := ones(world))
            assert tensor[0] == 2
        with world.subgroup([0, 1, 2] if step % 2 else [0, 2], "again") as group:
            if group.is_member:
                group.broadcast(ones(world), root=1)
        task = world.all_reduce(tensor := ones(world), async_op=True)
        while not task.poll():
            time.sleep(0.001)
        assert tensor[0] == 3
    if world.rank == 1:
        world.close()  # the others just exit


def reuses_a_name_for_other_members(world):
    """Rank 2 comes while the first group is still open; then a true conflict is corrected."""
    if world.rank < 2:
        with world.subgroup([0, 1], "tp") as group:
            group.barrier()
            time.sleep(0.5 + 0.5 * world.rank)
    with world.subgroup([0, 1, 2], "tp") as group:
        group.barrier()
    world.barrier()
    with world.subgroup([0, 1] if world.rank == 0 else [0, 1, 2], "dp") as group:
        try:
            group.connect()
        except rankwatch.GroupConflict:
            tell(conflict=world.rank)
        world.barrier()
    world.subgroup([0, 1, 2], "dp").barrier()


def polls_with_short_timeouts(world):
    warm_up(world)
    if world.rank == 1:
        time.sleep(3)
    task = world.all_reduce(tensor := ones(world), async_op=True)
    while True:
        try:
            task.wait(timeout=1)
            break
        except rankwatch.CommTimeout:
            pass
    assert tensor[0] == 3


def refused_calls(world):
    warm_up(world)
    if world.rank == 1:
        for call in (lambda: world.broadcast(ones(world), root=7), lambda: world.all_reduce(ones(world), "band")):
            try:
                call()
            except rankwatch.RankwatchError:
                tell(refused=True)
    warm_up(world)


def forks(world):
    warm_up(world)
    if not (child := os.fork()):
        try:
            world.barrier()
        except rankwatch.GroupClosed as error:
            tell(child=str(error))
        os._exit(0)
    os.waitpid(child, 0)
    warm_up(world)


def computes(world):
    import numpy

    backend, mine = world.backend, numpy.arange(6.0) * (world.rank + 1)
    x, y, z = (backend.from_numpy(mine, "float32", "cpu") for _ in range(3))
    part = backend.allocate(2, "float32", "cpu")
    world.all_reduce(x)
    world.reduce_scatter(part, x, "max")
    world.all_gather(y, part)
    world.all_to_all(x, y)
    if world.rank != 1:
        world.subgroup([0, 2]).broadcast(z, root=1)
    tell(rank=world.rank, numbers=[backend.to_numpy(tensor).tolist() for tensor in (x, y, z)])


# Faulty


def skips(world):
    for step in range(5):
        rankwatch.label(step=step)
        if (world.rank, step) != (1, 3):
            world.all_reduce(ones(world))  # !
        world.barrier()


def resumes_from_another_step(world):
    for step in range(3):
        rankwatch.label(step=step + 500 * (world.rank == 2))
        world.all_reduce(ones(world))


def another_reduce_op(world):
    warm_up(world)
    world.all_reduce(ones(world), "max" if world.rank == 2 else "sum")  # !
    time.sleep(600)


def all_receive_first(world):
    warm_up(world)
    world.recv(ones(world), (world.rank + 1) % 3)  # !
    world.send(ones(world), (world.rank - 1) % 3)


def connects_in_another_order(world):
    groups = [world.subgroup(range(3), name) for name in ("dp", "tp")]
    for group in groups[::-1] if world.rank == 2 else groups:
        group.all_reduce(ones(world))  # !


def raises(world):
    warm_up(world)
    if world.rank == 1:
        raise ValueError("a bad batch")  # !
    warm_up(world)


def crashes(world):
    warm_up(world)
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGSEGV)  # !
    warm_up(world)


def leaves_early(world):
    for step in range(5):
        if (world.rank, step) == (2, 3):
            break
        world.all_reduce(ones(world))  # !


def sleeps_before_a_group_connects(world):
    pair = world.subgroup([1, 2], "tp")
    if world.rank == 2:
        time.sleep(600)  # !
    if pair.is_member:
        pair.all_reduce(ones(world))
    world.barrier()


def times_out(world):
    warm_up(world)
    if world.rank == 1:
        time.sleep(600)  # !
    rankwatch.label(step=7)
    task = world.all_reduce(ones(world), async_op=True)
    try:
        task.wait(timeout=2)
    except rankwatch.CommTimeout as error:
        verdict = error.verdict and [error.verdict.cause, error.verdict.culprits]
        tell(is_its_task=error.task is task, verdict=verdict, text=str(error))
        raise


if __name__ == "__main__":
    if "ATTACH" in os.environ:
        rankwatch.attach(**json.loads(os.environ["ATTACH"]))
    for scenario in sys.argv[2:]:
        globals()[scenario](rankwatch.init(sys.argv[1]))
