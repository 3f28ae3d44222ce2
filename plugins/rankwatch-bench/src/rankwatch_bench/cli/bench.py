"""`rankwatch bench`"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from rankwatch import hookimpl
from rankwatch.backend import DTYPES, REDUCE_OPS
from rankwatch_bench.cli import ranks
from rankwatch_bench.cli.parameters import SIZE, Parsed
from rankwatch_bench.collectives import named
from rankwatch_bench.errors import BadInput

RANKWATCH_API = 1

_FIRST, _LAST = 8, 64 << 20
_MOST_ITERATIONS = 100_000
_NCCL_NAMES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32", "prod": "product"}
_PICTURES = (".png", ".svg", ".pdf")


def _listed(name: str, parse: Callable[[str], str]) -> Parsed:
    def parse_all(text: str) -> tuple[str, ...]:
        words = (word.strip().lower() for word in text.split(","))
        return tuple(dict.fromkeys(word if word == "all" else parse(word) for word in words))

    return Parsed(name, parse_all)


def _one_of(noun: str, choices: Sequence[str], word: str) -> str:
    if (name := _NCCL_NAMES.get(word, word)) not in choices:
        raise BadInput(f"{word!r} is no {noun}. Choose from: {', '.join(choices)}, all")
    return name


_COLLECTIVES = _listed("ops", named)
_DTYPES = _listed("dtypes", functools.partial(_one_of, "dtype", DTYPES))
_REDUCE_OPS = _listed("ops", functools.partial(_one_of, "reduce op", REDUCE_OPS))
_COUNTS = Parsed("n,...", lambda text: tuple(map(click.IntRange(1), text.split(","))))


def _only(short: str, name: str, value: int, reason: str) -> Callable[[ranks.Command], ranks.Command]:
    """A flag of nccl-tests that pasted commands have, and that can have one value here."""

    def check(_: click.Context, __: click.Parameter, given: int) -> None:
        if given != value:
            raise BadInput(f"{short} {given}: {reason.format(given)}")

    return click.option(short, name, type=int, default=value, hidden=True, expose_value=False, callback=check)


@click.command(context_settings={"show_default": True})
@ranks.options
@click.option("--collective", "collectives", type=_COLLECTIVES, default="all_reduce", help="One, a list, or all.")
@click.option("-b", "--minbytes", type=SIZE, help="The first size.  [default: 8]")
@click.option("-e", "--maxbytes", type=SIZE, help="The last size.  [default: 64M]")
@click.option("-f", "--stepfactor", type=ranks.above(1), help="From one size to the next.  [default: 2]")
@click.option("-i", "--stepbytes", type=SIZE, help="A fixed step, in place of -f.")
@click.option("-n", "--iters", "iterations", type=click.IntRange(1, _MOST_ITERATIONS), default=20, help="Timed calls.")
@click.option("-w", "--warmup_iters", "--warmup", "warmup", type=click.IntRange(0), default=5, help="Calls before.")
@click.option("-d", "--datatype", "dtypes", type=_DTYPES, default="float32", help="One, a list, or all.")
@click.option("-o", "--op", "reduce_ops", type=_REDUCE_OPS, default="sum", help="The reduce op: one, a list, or all.")
@click.option("-r", "--root", type=click.IntRange(0), default=0, help="Within its group.")
@click.option("-c", "--check", type=click.IntRange(0), default=1, help="0 leaves the results unchecked.")
@click.option("-a", "--average", type=click.IntRange(0, 3), default=1, help="Of ranks' medians: first, mean, min, max.")
@_only("-g", "--ngpus", 1, "each rank has one GPU. Pass --nproc {} in its place")
@_only("-t", "--nthreads", 1, "each rank has one thread. Pass --nproc {} in its place")
@_only("-m", "--agg_iters", 1, "each call is timed alone")
@_only("-z", "--blocking", 0, "ranks do not meet between the timed calls")
@_only("-G", "--cudagraph", 0, "calls are not captured in a graph")
@click.option("--group-size", "group_sizes", type=_COUNTS, help="Split the world into groups of neighbours.")
@click.option("--strided", is_flag=True, help="Take the members of those groups as far apart as can be.")
@click.option("--group", "groups", type=ranks.MEMBERS, multiple=True, help="A group to measure, as 0,2,4-7.")
@click.option("--through-api", is_flag=True, help="Time rankwatch's calls, also where the framework has a bare one.")
@click.option("--csv", type=ranks.FILE, metavar="FILE", help="Write the results there.")
@click.option("--plot", type=ranks.FILE, metavar="FILE", help="Draw them, as .png, .svg or .pdf.")
def bench(
    backend: str | None,
    nproc: int | None,
    device: str | None,
    timeout: float,
    minbytes: int | None,
    maxbytes: int | None,
    stepfactor: float | None,
    stepbytes: int | None,
    plot: Path | None,
    **flags: Any,
) -> int:
    """Time collectives and check their results, with the flags and the table of nccl-tests.

    Exits 0, 3 if a result is wrong, 2 for bad input, and 1 if a call fails.
    """
    from rankwatch_bench.job import launch
    from rankwatch_bench.measure import settings
    from rankwatch_bench.measure.run import run

    if plot and plot.suffix.lower() not in _PICTURES:
        raise BadInput(f"--plot {plot}: the name must end in {', '.join(_PICTURES)}")
    if flags["strided"] and not flags["group_sizes"]:
        raise BadInput("--strided needs --group-size")
    if flags["json"] and flags["json"] == flags["csv"]:
        raise BadInput(f"--json and --csv both name {flags['json']}")
    first = min(_FIRST, _FIRST if maxbytes is None else maxbytes) if minbytes is None else minbytes
    sizes = settings.sizes(first, max(first, _LAST) if maxbytes is None else maxbytes, stepfactor, stepbytes)
    flags.update(check=bool(flags["check"]), group_sizes=flags["group_sizes"] or ())
    chosen = settings.BenchSettings(sizes=sizes, plot=plot, **flags)
    options = launch.LaunchOptions(backend, nproc, device, timeout)
    work = functools.partial(run, chosen, launch.offer_for(options).name)
    if nproc is None:
        return launch.run_as_rank(options, work)
    settings.layouts(chosen, nproc)
    chosen.check_files()
    return launch.start(options, [work] * nproc)


@hookimpl
def rankwatch_command() -> click.Command:
    """Add `rankwatch bench`."""
    return bench
