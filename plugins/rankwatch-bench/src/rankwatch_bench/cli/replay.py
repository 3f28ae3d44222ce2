"""`rankwatch replay`"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from rankwatch import hookimpl
from rankwatch_bench.cli import ranks
from rankwatch_bench.cli.parameters import Parsed

RANKWATCH_API = 1

_MOST_PASSES = 10_000
_GROUP = Parsed("ranks", lambda text: () if text.strip().lower() in ("default", "world") else ranks.members(text))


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
@click.option("--assume-group", type=_GROUP, help="For calls that have lost theirs: default, or its ranks.")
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
    assume_group: tuple[int, ...] | None,
    **flags: Any,
) -> int:
    """Run a recorded job's communication again, and time it by op and size.

    Exits 0, 3 if the ranks' traces do not fit together, 2 for bad input, and 1 if a call fails.
    """
    from rankwatch_bench.job.launch import Options
    from rankwatch_bench.replay import plan, run

    settings = run.Settings(plan.Source(trace_type, trace_path, groups, assume_group, blocking), **flags)
    return run.replay(settings, Options(backend, nproc, device, timeout), dry_run)


@hookimpl
def rankwatch_command() -> click.Command:
    return replay
