"""Memory and disk over a million collectives on two nodes, beside what they were after a fifth of them."""

import json
import sys

from launch import Job, launch

COUNT = int(sys.argv[1]) if sys.argv[1:] else 1_000_000


def sizes(job: Job) -> list[float]:
    """In MB: the ranks together, the watchers together, and all files."""
    watchers = job.process.children()
    ranks = [rank for watcher in watchers for child in watcher.children() for rank in child.children()]
    memory = [sum(process.memory_info().rss for process in processes) for processes in (ranks, watchers)]
    files = [path for path in job.scratch.rglob("[!.]*") if path.is_file()]
    return [size / 1e6 for size in (*memory, sum(path.stat().st_size for path in files))]


print(f"{'calls':>10}{'ranks':>18}{'watchers':>18}{'disk':>18}")
with launch(2, "soak", str(COUNT), watched=True, nodes=2, limit=3600) as job:
    job.until("@done")
    first: list[float] = []
    for _ in range(9):
        done, now = int(job.until("@done")), sizes(job)
        first = first or now
        cells = (f"{size:9.1f} MB{size / base:6.2f}" for size, base in zip(now, first, strict=True))
        print(f"{done:10,}{''.join(cells)}", flush=True)
    said = job.until("rankwatch:")
    job.process.wait()
    print(f"{said}; {len(list(job.scratch.glob('run/verdict-*.json')))} attempt, with the cause", end=" ")
    print(json.loads((job.scratch / "run" / "verdict.json").read_text())["cause"])
