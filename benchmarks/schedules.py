"""Checking schedules, and following one: python schedules.py [check|follow]

check: `rankwatch schedule check` on 64 ranks, as the microbatches double; and beside torch's own validator.
follow: a pipeline of two ranks with small stages, in which followed and unfollowed iterations take turns.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS = 64
SIZES = (128, 256, 512, 1024, 2048)
AIM = 1024
REPEATS = 3
ROUNDS, MICROBATCHES = 60, 16


def one_f_one_b(rank: int, microbatches: int) -> list[tuple[int, str, int]]:
    ahead = RANKS - 1 - rank
    turns = range(microbatches + ahead)
    pairs = ([(rank, "F", n)] * (n < microbatches) + [(rank, "B", n - ahead)] * (n >= ahead) for n in turns)
    return [action for pair in pairs for action in pair]


def looped_and_split(rank: int, microbatches: int) -> list[tuple[int, str, int]]:
    stages, numbers = (rank, RANKS + rank), range(microbatches)
    forwards = [(stage, "F", n) for stage in stages for n in numbers]
    return forwards + [(stage, kind, n) for stage in stages[::-1] for n in numbers for kind in "IW"]


def spelled(rows: list[list[tuple[int, str, int]]], comms: bool) -> str:
    last = max(stage for stage, _, _ in rows[-1])

    def cells(stage: int, kind: str, n: int) -> list[str]:
        way, takes, gives = ("F", stage > 0, stage < last) if kind == "F" else ("B", stage < last, stage > 0)
        talks = comms and kind != "W"
        return (
            [f"{stage}RECV_{way}{n}"] * (talks and takes)
            + [f"{stage}{kind}{n}"]
            + [f"{stage}SEND_{way}{n}"] * (talks and gives)
        )

    return "".join(",".join(cell for action in row for cell in cells(*action)) + "\n" for row in rows)


def best(action) -> float:
    def once() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return min(once() for _ in range(REPEATS))


def torchs_validator(path: Path, stages: int) -> None:
    """It looks at each rank's own order only, and not at messages or cycles."""
    from torch.distributed.pipelining.schedules import _Action, _validate_schedule

    rows = (line.split(",") for line in path.read_text().splitlines())
    _validate_schedule({rank: [*map(_Action.from_str, row)] for rank, row in enumerate(rows)}, RANKS, stages, AIM)


def checking(folder: Path) -> None:
    from rankwatch_pipeline import check

    path = folder / "schedule.csv"
    command = [sys.executable, "-m", "rankwatch", "schedule", "check", str(path)]
    for title, make, comms in (
        ("1F1B", one_f_one_b, False),
        ("1F1B with sends and receives", one_f_one_b, True),
        ("two stages a rank, I and W, with sends and receives", looped_and_split, True),
    ):
        print(f"{title}, {RANKS} ranks")
        each = []
        for microbatches in SIZES:
            path.write_text(spelled([make(rank, microbatches) for rank in range(RANKS)], comms))
            result = check(path)
            result.raise_if_invalid()
            seconds = best(lambda: check(path))
            each.append(seconds / len(result.schedule) * 1e6)
            line = f"{microbatches:7,} microbatches{len(result.schedule):11,} actions"
            line += f"{seconds:7.2f} s{each[-1]:6.2f} µs each"
            if microbatches == AIM:
                whole = best(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
                theirs = best(lambda stages=result.schedule.stages: torchs_validator(path, stages))
                line += (
                    f"; the command {whole:.2f} s; torch's validator {theirs:.2f} s, {theirs / seconds:.1f} times ours"
                )
            print(line, flush=True)
        print(f"  an action of the largest takes {each[-1] / each[0]:.2f} times as long as one of the smallest")


def rank_main() -> None:
    """Only the plugin is switched off and on, so the ratio is its own cost beside a job that is recorded anyway."""
    import torch
    import torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleavedZeroBubble

    from rankwatch.record import attach
    from rankwatch_pipeline.follow.plugin import torch as hooks

    dist.init_process_group("gloo")
    rank, cpu = dist.get_rank(), torch.device("cpu")
    for kind, each, width in ((Schedule1F1B, 1, 4), (ScheduleInterleavedZeroBubble, 2, 4), (Schedule1F1B, 1, 512)):
        batch = torch.ones(MICROBATCHES * max(1, width // 4), width)
        stages = [PipelineStage(torch.nn.Linear(width, width), rank + 2 * n, 2 * each, cpu) for n in range(each)]
        schedule = kind(stages if each > 1 else stages[0], MICROBATCHES, loss_fn=torch.nn.functional.mse_loss)
        times: dict[bool, list[float]] = {False: [], True: []}
        for is_followed in [False, True] * ROUNDS:
            hooks.rankwatch_uninstrument("torch-pipeline")
            if is_followed:
                hooks.rankwatch_instrument("torch-pipeline", attach.recorder)
            schedule.step(*[batch] * (rank == 0), target=batch)  # the first after a change spells the plan
            start = time.thread_time()
            schedule.step(*[batch] * (rank == 0), target=batch)
            times[is_followed].append(time.thread_time() - start)
        actions = len(getattr(schedule, "pipeline_order_with_comms", schedule.pipeline_order)[rank])
        if rank == 0:
            added = statistics.median(on - off for off, on in zip(*times.values(), strict=True))
            name = f"{kind.__name__}, Linear({width}, {width})"
            print(json.dumps([name, statistics.median(times[False]) / actions, added / actions]), flush=True)
    dist.destroy_process_group()


def following(folder: Path) -> None:
    job = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [sys.executable, "-m", "rankwatch", "run", "--dir", str(folder), "--", sys.executable, *job, __file__]
    done = subprocess.run([*command, "rank"], check=True, capture_output=True, text=True, timeout=300)
    for name, plain, added in map(json.loads, done.stdout.splitlines()):
        cost = f"following adds {added * 1e6:.1f} µs, which makes {1 + added / plain:.3f} times"
        print(f"{name}: {plain * 1e6:.0f} µs of CPU for each action; {cost}")


if sys.argv[1:] == ["rank"]:
    rank_main()
else:
    print(f"{len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or ("check", "follow"):
            {"check": checking, "follow": following}[part](Path(scratch))
