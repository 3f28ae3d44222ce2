"""overhead.py [gloo|nccl|paddle] [calls|steps|start]... [compiled]: what recording adds, beside Flight Recorder.

With `compiled`, the Python recorder is left out.

A bare job and a recording one take turns, the other asleep, so that both meet the same machine. Each figure is the
median of fresh pairs, with their lowest and highest.
"""

import contextlib
import functools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

KIND = next((word for word in sys.argv[1:] if word in ("gloo", "nccl", "paddle")), "gloo")
PAIRS = int(os.environ.get("PAIRS", 5))
DEPTHS = (5, 30, 100)
RECORDERS = ["compiled", "python"] if KIND == "paddle" else ["Flight Recorder", "compiled", "python"]
RECORDERS = [name for name in RECORDERS if name != "python" or "compiled" not in sys.argv]
RANKWATCH = [sys.executable, "-m", "rankwatch"]

Ask = Callable[[str], list[float]]


@contextlib.contextmanager
def job(recorder: str, ranks: int) -> Iterator[Ask]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"RANK": 0, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "PYTHONHASHSEED": 0}
    if KIND == "paddle":
        env = {
            **env,
            "PADDLE_DISTRI_BACKEND": "gloo",
            "PADDLE_TRAINERS_NUM": ranks,
            "PADDLE_MASTER": f"127.0.0.1:{port}",
        }
    env["MALLOC_MMAP_THRESHOLD_"] = env["MALLOC_TRIM_THRESHOLD_"] = 1 << 30  # or page faults drown a step's difference
    env["TORCH_FR_BUFFER_SIZE"] = 2000 if recorder == "Flight Recorder" else 0
    command = [sys.executable, str(Path(__file__).resolve().with_name("overhead_job.py")), KIND]
    if recorder in ("compiled", "python"):
        env["RANKWATCH_RECORDER"], command = recorder, [*RANKWATCH, "run", "--", *command]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with tempfile.TemporaryDirectory() as scratch:
        env = {**os.environ, **{name: str(value) for name, value in env.items()}}
        process = subprocess.Popen(["timeout", "600", *command], cwd=scratch, env=env, **options)

        def ask(order: str) -> list[float]:
            print(order, file=process.stdin, flush=True)
            said = ""
            for line in process.stdout:
                if line.startswith("@") and "rankwatch: warning" not in said:
                    return [*map(float, line[1:].split())]
                said += line
                if "rankwatch: warning" in line:
                    break
            raise RuntimeError(said)

        try:
            yield ask
        finally:
            process.communicate()


def in_turns(recorder: str, ranks: int, orders: Sequence[str], turns: int) -> list[tuple[float, float]]:
    """For each figure of each order, and for memory: the bare job's median, and the median of what the other added."""
    with job("bare", ranks) as bare, job(recorder, ranks) as other:
        found = []
        for order in orders:
            answers: dict[Ask, list[list[float]]] = {bare: [], other: []}
            for turn in range(turns * 3 // 2):  # the first third warms up, until the rings have wrapped
                for ask in (bare, other) if turn % 2 else (other, bare):
                    answers[ask].append(ask(order))
            for alone, recorded in zip(
                *(zip(*answers[ask][-turns:], strict=True) for ask in (bare, other)), strict=True
            ):
                found.append((statistics.median(alone), statistics.median(map(float.__sub__, recorded, alone))))
        return [*found, (size := bare("memory")[0], other("memory")[0] - size)]


def spread(values: Sequence[float], scale: float, unit: str) -> str:
    low, middle, high = (scale * value for value in (min(values), statistics.median(values), max(values)))
    return f"{middle:+.1f} {unit} ({low:.1f} to {high:.1f})"


def row(title: str, bare: str, cells: Sequence[str]) -> None:
    print(f"{title:24}{bare:>10}{''.join(f'{cell:>36}' for cell in cells)}", flush=True)


def measured(
    measure: Callable[[str], list[tuple[float, float]]], pairs: int
) -> Iterator[tuple[float, list[list[float]]]]:
    """For each figure, the bare job's and what each recorder added in each pair."""
    rounds = [[measure(recorder) for recorder in RECORDERS] for _ in range(pairs)]
    for figure in range(len(rounds[0][0])):
        bare = statistics.median(pair[figure][0] for one in rounds for pair in one)
        yield bare, [[pair[figure][1] for pair in column] for column in zip(*rounds, strict=True)]


def can_run(ranks: int) -> bool:
    """A step on the simulator computes nothing, so its time would mean nothing."""
    if KIND != "nccl" or "SIMGPU" in os.environ:
        return KIND != "nccl"
    return subprocess.check_output(["nvidia-smi", "--list-gpus"]).count(b"\n") >= ranks


def with_ratios(title: str, bare: float, added: Sequence[Sequence[float]]) -> None:
    peer = statistics.median(added[0])
    ratios = ("" if KIND == "paddle" else f", {statistics.median(one) / peer:.2f}x" for one in added)
    row(
        title,
        f"{bare * 1e6:.1f} us",
        [spread(one, 1e6, "us") + ratio for one, ratio in zip(added, ratios, strict=True)],
    )


def calls_on_nccl() -> None:
    orders = ["on_nccl sync", "on_nccl wait"]
    *figures, _ = measured(functools.partial(in_turns, ranks=1, orders=orders, turns=14), PAIRS)
    for title, own, others in zip(
        ("a synchronous call", "a call and its wait()"), figures[::2], figures[1::2], strict=True
    ):
        both = [[*map(float.__add__, *pair)] for pair in zip(own[1], others[1], strict=True)]
        with_ratios(title, own[0] + others[0], both)
        with_ratios("  the calling thread", *own)
        row("  other threads", f"{others[0] * 1e6:.1f} us", [spread(one, 1e6, "us") for one in others[1]])


def calls() -> None:
    if KIND == "nccl":
        return calls_on_nccl()
    for ranks, depths in ((1, DEPTHS), (2, (30,))):
        orders = [f"call {depth}" for depth in depths]
        *figures, (size, grown) = measured(functools.partial(in_turns, ranks=ranks, orders=orders, turns=42), PAIRS)
        for depth, (bare, added) in zip(depths, figures, strict=True):
            with_ratios(f"{depth} frames, world of {ranks}", bare, added)
        row("memory of a rank", f"{size / 1e6:.0f} MB", [spread(one, 1e-6, "MB") for one in grown])
    return None


def steps() -> None:
    if not can_run(2):
        print("A step needs two GPUs.")
        return
    ways = ["DataParallel"] if KIND == "paddle" else ["DDP", "FSDP2"]
    figures = measured(functools.partial(in_turns, ranks=2, orders=[f"step {how}" for how in ways], turns=30), PAIRS)
    for how, (bare, added) in zip(ways, figures, strict=False):
        row(f"a {how} step", f"{bare * 1e3:.1f} ms", [spread(one, 100 / bare, "%") for one in added])


def start() -> None:
    def once(recorder: str) -> float:
        with job(recorder, 2 if KIND == "paddle" else 1) as ask:
            return ask("started")[0]

    alone, *others = zip(*([once(recorder) for recorder in ("bare", *RECORDERS)] for _ in range(PAIRS)), strict=True)
    bare, added = statistics.median(alone), [list(map(float.__sub__, other, alone)) for other in others]
    row("start-up", f"{bare * 1e3:.0f} ms", [spread(one, 1e3, "ms") for one in added])


subprocess.run([*RANKWATCH, "build"], check=True, stdout=subprocess.DEVNULL)
row(KIND, "bare", RECORDERS)
for part in [part for part in (calls, steps, start) if part.__name__ in sys.argv] or (calls, steps, start):
    part()
