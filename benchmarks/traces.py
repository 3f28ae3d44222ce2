"""traces.py: the memory and time that checking execution traces of 1 GB a rank takes, beside `json.load` of one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rankwatch import tools

SIZE = 10**9
LOADED = SIZE // 10
RANKS = 2
LOAD = "import json, sys; json.load(open(sys.argv[1]))"


def record(folder: str) -> None:
    """One step of a real job."""
    import torch
    import torch.distributed as dist
    from torch.profiler import ExecutionTraceObserver, profile

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoderLayer(16, 2, 32))
    observer = ExecutionTraceObserver().register_callback(f"{folder}/step{dist.get_rank()}.json")
    with profile(execution_trace_observer=observer):
        model(torch.ones(4, 2, 16)).sum().backward()
        for count in range(1, 20):
            dist.all_reduce(torch.ones(count))
    observer.unregister_callback()


def repeat(nodes: list[dict], file: Path, size: int) -> None:
    """The same step again and again, under new ids."""
    stride = max(node["id"] for node in nodes)
    parts = [(node.pop("id"), node.pop("ctrl_deps"), json.dumps(node)[1:]) for node in map(dict, nodes)]
    steps = size // sum(len(rest) + 40 for _, _, rest in parts)
    with open(file, "w") as out:
        out.write('{"schema": "1.1.1", "nodes": [{"id": 0, "name": "root"}')
        for base in range(0, steps * stride, stride):
            out.writelines(
                f',\n{{"id": {id + base}, "ctrl_deps": {parent + base}, {rest}' for id, parent, rest in parts
            )
        out.write("]}")


def measure(*arguments: object) -> tuple[float, float]:
    """Seconds, and the most MB held."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def main(folder: Path) -> None:
    with tools.start_ranks(RANKS, [__file__, str(folder)]) as ranks:
        assert not any(tools.wait_for_ranks(ranks, 120))
    step = json.loads((folder / "step0.json").read_text())["nodes"]
    step = [node for node in step if "process_group" not in node["name"]]
    for title, nodes in (("a training step", step), ("calls alone", [n for n in step if "c10d::" in n["name"]])):
        repeat(nodes, folder / "small", LOADED)
        seconds, held = (figure * SIZE / LOADED for figure in measure("-c", LOAD, folder / "small"))
        repeat(nodes, folder / "rank-0.json", SIZE)
        for rank in range(1, RANKS):
            (folder / f"rank-{rank}.json").unlink(missing_ok=True)
            (folder / f"rank-{rank}.json").hardlink_to(folder / "rank-0.json")
        took, peak = measure(
            "-m", "rankwatch", "replay", "--dry-run", "--trace-path", folder, "--json", folder / "r.json"
        )
        calls = sum(json.loads((folder / "r.json").read_text())["replayed"].values())
        print(f"{title}, {calls:,} calls a rank: {peak:,.0f} MB for {RANKS} ranks, and {took / RANKS:.0f} s for each")
        print(f"  {peak / held:.3f} of json.load's memory and {took / RANKS / seconds:.1f} of its time, from a tenth")


if __name__ == "__main__":
    if sys.argv[1:]:
        record(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
