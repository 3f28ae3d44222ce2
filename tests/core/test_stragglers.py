"""Who is named in a job that runs, from durations alone. Each rank's clock starts somewhere else."""

from collections import Counter
from random import Random

import pytest

from rankwatch import CommTask, Frame, GroupInfo, RankState, Snapshot
from rankwatch.diagnose import stragglers

SIZE = 8
WORLD = [GroupInfo("default", tuple(range(SIZE)))]
TP = [GroupInfo(f"tp{n}", (n, n + 1)) for n in range(0, SIZE, 2)]
DP = [GroupInfo(f"dp{n}", tuple(range(n, SIZE, 2))) for n in range(2)]


def run(work, meshes=(WORLD,), steps=40, seed=0):
    """`work` gives the seconds that a rank computes in a step, before it meets its group of each mesh."""
    random, clocks, tasks = Random(seed), [0.0] * SIZE, [[] for _ in range(SIZE)]
    stacks = [(Frame("/job/train.py", line),) for line in (1, 2)]
    for step in range(steps):
        clocks = [now + work(rank, step) * random.uniform(0.95, 1.05) for rank, now in enumerate(clocks)]
        for stack, mesh in zip(stacks, meshes, strict=False):
            for group in mesh:
                end = max(clocks[rank] for rank in group.members) + 0.002
                for rank in group.members:
                    times = {"issued_at": clocks[rank] + 1000 * rank, "changed_at": end + 1000 * rank}
                    tasks[rank].append(CommTask(rank, "all_reduce", group, step + 1, stack=stack, **times))
                    clocks[rank] = end
    return stragglers.find(Snapshot(SIZE, {rank: RankState(rank, tuple(own)) for rank, own in enumerate(tasks)}))


@pytest.mark.parametrize("seed", range(5))
def test_rank_that_is_a_fifth_slower_is_named_with_its_line_and_cost(seed):
    (found,) = run(lambda rank, _: 0.12 if rank == 5 else 0.1, seed=seed)
    assert (found.rank, found.late, found.calls, found.site.line) == (5, 40, 40, 1)
    assert found.seconds == pytest.approx(0.02, abs=0.003) and found.share == pytest.approx(1 / 6, abs=0.02)


def test_rank_that_is_late_because_it_waited_for_the_slow_one_is_not_named():
    assert [found.rank for found in run(lambda rank, _: 0.12 if rank == 5 else 0.1, (TP, DP))] == [5]


def run_pipelines(pipelines, groups, slow=None, steps=30, microbatches=4):
    """Each stage runs all its forwards and then all its backwards, and meets its group."""
    clocks, tasks, counts = [1.0] * SIZE, [[] for _ in range(SIZE)], Counter()
    for step in range(steps):
        for way, ranks in [(way, ranks[::way]) for ranks in pipelines for way in (1, -1)]:
            for _ in range(microbatches):
                for source, rank in zip([None, *ranks], ranks, strict=False):
                    if source is not None:
                        counts[source, rank] += 1
                        begun, clocks[rank] = clocks[rank], max(clocks[rank], clocks[source])
                        times = {"issued_at": begun, "awaited_at": begun, "changed_at": clocks[rank]}
                        tasks[rank].append(CommTask(rank, "recv", WORLD[0], counts[source, rank], peer=source, **times))
                    clocks[rank] += (0.01 if way > 0 else 0.02) * (1.5 if rank == slow else 1)
        for group in groups:
            end = max(clocks[rank] for rank in group.members)
            for rank in group.members:
                tasks[rank].append(
                    CommTask(rank, "all_reduce", group, step + 1, issued_at=clocks[rank], changed_at=end)
                )
                clocks[rank] = end
    found = stragglers.find(Snapshot(SIZE, {rank: RankState(rank, tuple(own)) for rank, own in enumerate(tasks)}))
    return [one.rank for one in found]


def test_first_stage_of_an_even_pipeline_is_not_named_for_ending_last():
    assert run_pipelines([range(SIZE)], WORLD) == []


def test_slow_stage_is_named_beside_its_replica_and_not_the_stages_that_wait_for_it():
    replicas = [GroupInfo(f"dp{n}", (n, n + 4)) for n in range(4)]
    assert run_pipelines([range(4), range(4, 8)], replicas, slow=6) == [6]


def test_slow_start_and_a_checkpoint_do_not_hide_it():
    pauses = {(0, 1): 60.0, (0, 20): 30.0}
    assert [found.rank for found in run(lambda rank, step: pauses.get((rank, step), 0.1 + 0.02 * (rank == 5)))] == [5]


@pytest.mark.parametrize(
    "work",
    [
        lambda rank, step: 0.1,
        lambda rank, step: 0.2 if rank == step % SIZE else 0.1,
        lambda rank, step: 5.0 if rank == 0 and step % 8 == 0 else 0.1,
        lambda rank, step: 0.0004 if rank == 5 else 0.0001,
    ],
    ids=["even", "each in turn", "checkpoints", "under a millisecond"],
)
@pytest.mark.parametrize("meshes", [(WORLD,), (TP, DP)], ids=["flat", "mesh"])
def test_job_with_no_rank_that_is_always_slow_names_no_one(work, meshes):
    assert [run(work, meshes, seed=seed) for seed in range(5)] == [()] * 5
