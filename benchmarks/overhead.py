"""What recording adds to a bare call and to a DDP step, as a ratio to the same job unwatched."""

import statistics

from launch import launch

ROUNDS = 3


def seconds(ranks: int, work: str, *, watched: bool) -> float:
    with launch(ranks, "timed", work, watched=watched) as job:
        return float(job.until("@seconds"))


print(f"{'':40}{'alone':>12}{'watched':>12}   ratio")
for title, ranks, work in (
    ("all_reduce of one float, 1 rank", 1, "call"),
    ("all_reduce of one float, 2 ranks", 2, "call"),
    ("DDP step of 2M parameters, 2 ranks", 2, "step"),
):
    rounds = [[seconds(ranks, work, watched=watched) for watched in (False, True)] for _ in range(ROUNDS)]
    alone, watched = map(statistics.median, zip(*rounds, strict=True))
    print(f"{title:40}{alone * 1e6:9.0f} us{watched * 1e6:9.0f} us{watched / alone:8.2f}", flush=True)
