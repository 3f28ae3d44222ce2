"""`rankwatch replay`"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from rankwatch import hookimpl
from rankwatch.backend import OPS
from rankwatch_bench.cli import ranks
from rankwatch_bench.cli.parameters import Parsed
from rankwatch_bench.errors import BadInput

RANKWATCH_API = 1

_MOST_PASSES = 10_000

_Assumption = tuple[tuple[int, ...], str, int | None]


def _assumption(text: str) -> _Assumption:
    calls, _, group = text.lower().rpartition("=")
    op, _, count = map(str.strip, calls.partition(":"))
    if calls and (op not in OPS or not re.fullmatch("[0-9]{0,19}", count)):
        raise BadInput(f"{calls!r} is no op, such as all_reduce, and no op and count, such as all_reduce:1024")
    return () if group.strip() in ("default", "world") else ranks.members(group), op, int(count) if count else None


@click.command(context_settings={"show_default": True})
@click.option("--trace-type", type=click.Choice(["et", "journal"]), default="et", help="Execution traces, or a run.")
@click.option("--trace-path", type=ranks.FILE, required=True, metavar="DIR", help="The traces, or the run folder.")
@ranks.options
@click.option("--dry-run", is_flag=True, help="Check and summarise the traces, and start no rank.")
@click.option("-n", "--iters", "passes", type=click.IntRange(1, _MOST_PASSES), default=3, help="Timed passes.")
@click.option("-w", "--warmup", type=click.IntRange(0, _MOST_PASSES), default=1, help="Passes before.")
@click.option("--blocking", is_flag=True, help="Wait for each call as soon as can be, so that its time is its own.")
@click.option("--model", metavar="MODEL", help="Predict the time with a model, as `rankwatch model predict` takes it.")
@click.option("--ranks-per-host", type=click.IntRange(1), metavar="N", help="Of the job that the model predicts.")
@click.option("--group", "groups", type=ranks.MEMBERS, multiple=True, help="A group that the traces do not list.")
@click.option(
    "--assume-group",
    type=Parsed("[op[:count]=]ranks", _assumption),
    multiple=True,
    help="For calls that may have run on several: default, or its ranks.",
)
def replay(
    trace_type: str,
    trace_path: Path,
    backend: str | None,
    nproc: int | None,
    device: str | None,
    timeout: float,
    dry_run: bool,
    blocking: bool,
    groups: Sequence[tuple[int, ...]],
    assume_group: Sequence[_Assumption],
    **flags: Any,
) -> int:
    """Run a recorded job's communication again, and time it by op and size.

    Exits 0, 3 if the ranks' traces do not fit together, 2 for bad input, and 1 if a call fails.
    """
    from rankwatch_bench.job.launch import LaunchOptions
    from rankwatch_bench.replay import plan, run
    from rankwatch_bench.replay.lost_groups.candidates import Assumption

    assumptions = [Assumption(*given) for given in assume_group]
    settings = run.ReplaySettings(plan.Source(trace_type, trace_path, groups, assumptions, blocking), **flags)
    return run.replay(settings, LaunchOptions(backend, nproc, device, timeout), dry_run)


@hookimpl
def rankwatch_command() -> click.Command:
    """Add `rankwatch replay`."""
    return replay
