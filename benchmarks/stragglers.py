"""Who is named when rank 2 of four on two nodes is slower, beside an even job. Each step varies by 5% either way."""

import json

from launch import launch

RUNS = 3

for slowness in (1.0, 1.1, 1.2):
    named = []
    for _ in range(RUNS):
        with launch(4, "steps", str(slowness), watched=True, nodes=2) as job:
            job.process.wait()
            found = json.loads((job.scratch / "run" / "verdict.json").read_text())["stragglers"]
        named.append(" and ".join(f"rank {one['rank']} at {one['share']:.0%}" for one in found) or "no one")
    print(f"{slowness - 1:4.0%} slower: {', '.join(named)}", flush=True)
