"""What the leader needs for a large job, beside a tenth of it; and what each node asks of the shared folder.

The ranks' states are simulated. The heartbeats, dumps, files, leader and reports are the real ones.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from cluster_files import write_run
from cluster_simulation import SCENARIOS, simulate

from rankwatch.plugins import TOOLS, Plugins
from rankwatch.watch.cluster import digests, messages
from rankwatch.watch.cluster.collector import Collector
from rankwatch.watch.cluster.leader import Leader
from rankwatch.watch.cluster.shared_folder import SharedFolder
from rankwatch.watch.cluster.worlds import ClusterWorlds
from rankwatch.watch.storage.archive import Archive
from rankwatch.watch.storage.folder import Run
from rankwatch.watch.timings import WatchTimings

TIMINGS = WatchTimings()

SIZES = (1_664, 16_384)
FAULTS = ("skip_dp", "mismatch_default", "killed_all_fail", "stalled_chains", "order_device", "transport", "busy")
ROUNDS = 3


def in_a_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def prepare(folder: Path, scenario: str, size: int) -> float:
    snapshot = simulate(scenario, size)
    write_run(folder, snapshot)
    return snapshot.now


def judge(folder: Path, now: float, scenario: str) -> tuple[float, float, float]:
    """Seconds from the first file to the verdict, and on to its stored reports; and the peak in MB."""
    plugins = Plugins(TOOLS, sys.exit).load()
    archive = Archive(folder, Run(), plugins, sys.exit, TIMINGS)
    began = time.perf_counter()
    leader = Leader(messages.Decision(), archive, plugins, 60.0, TIMINGS, print)
    leader.update(Collector(SharedFolder(folder / "exchange"), 1, TIMINGS).collect(now), now, 10.0, last=True)
    judged = time.perf_counter()
    archive.begin(is_new_run=True)
    archive.drain()
    assert SCENARIOS[scenario].is_met_by(leader.verdict), leader.verdict.summary
    return judged - began, time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def traffic(folder: Path, now: float) -> str:
    collector, worlds = Collector(SharedFolder(folder / "exchange"), 1, TIMINGS), ClusterWorlds()
    worlds.place(collector.collect(now))
    began = time.process_time()
    nodes = collector.collect(now)
    worlds.place(nodes)
    digests.disagreement((node.heartbeat.parts[0] for node in nodes), ())
    period, cost = TIMINGS.heartbeat_period_of(len(nodes)), time.process_time() - began
    heartbeat, dump = (
        sum(path.stat().st_size for path in (folder / "exchange" / "1" / kind).iterdir()) / len(nodes)
        for kind in ("nodes", "parcels")
    )
    return (
        f"{len(nodes):,} nodes, each {period:.1f} s: a heartbeat of {heartbeat:,.0f} B,"
        f" or {heartbeat / period:,.0f} B/s; a dump is {dump:,.0f} B;"
        f" the leader of a healthy job uses {cost / period:.0%} of a core"
    )


if __name__ == "__main__":
    print(f"{'':18}{'1,664 ranks':>12}{'16,384':>10}{'ratio':>7}{'stored':>10}{'peak':>10}")
    for scenario in sys.argv[1:] or FAULTS:
        best, notes = [], []
        for size in SIZES:
            with tempfile.TemporaryDirectory() as scratch:
                now = in_a_fresh_process(prepare, Path(scratch), scenario, size)
                best.append(min(in_a_fresh_process(judge, Path(scratch), now, scenario) for _ in range(ROUNDS)))
                notes += [traffic(Path(scratch), now)] if scenario == "busy" else []
        (small, _, _), (large, stored, peak) = best
        figures = f"{small:10.2f} s{large:8.2f} s{large / small:7.1f}{stored:8.2f} s{peak:7.0f} MB"
        print(f"{scenario:18}{figures}", *notes, sep="\n", flush=True)
