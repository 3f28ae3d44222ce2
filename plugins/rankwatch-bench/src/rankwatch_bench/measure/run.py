"""A rank's part in `rankwatch bench`. Rank 0 also reports."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from rankwatch import CommError, Group
from rankwatch.text import printable
from rankwatch_bench import units
from rankwatch_bench.errors import BadInput
from rankwatch_bench.job.context import RankContext
from rankwatch_bench.job.launch import FAULT
from rankwatch_bench.measure import results, table, trial
from rankwatch_bench.measure.settings import BenchSettings, Sweep, sweeps
from rankwatch_bench.measure.trial import Sample, Trial


def run(settings: BenchSettings, backend: str, context: RankContext) -> int:
    """Measure every sweep, and return the exit status."""
    with context.shared_refusal():
        if context.rank == 0:
            settings.check_files()
        planned, lacking = sweeps(settings, context.size, context.support)
        groups = [_group(context, sweep) for sweep in planned]
        for sweep, group in zip(planned, groups, strict=True):
            if group:
                context.check_memory(_named(sweep, sweep.counts[-1]), *trial.memory(sweep, group.rank))
    found = results.BenchResults(
        backend=backend,
        transport=context.support.transport,
        device=context.device,
        clock=context.clock.name,
        world=context.size,
        hosts=len(set(context.hosts)),
        results=[],
    )
    stream = sys.stderr if "-" in (str(settings.json), str(settings.csv)) else sys.stdout

    def say(lines: Iterable[str]) -> None:
        if context.rank == 0:
            for line in lines:
                tqdm.write(printable(line), stream)
            stream.flush()

    say([f"# Passed over, as {context.support.transport} lacks them: {', '.join(lacking)}"] * bool(lacking))
    say(["# There is one rank, so no network is measured. Pass --nproc, or use a launcher."] * (context.size == 1))
    tqdm.monitor_interval = 0  # its thread would wake in the middle of a measurement
    total = sum(len(sweep.counts) for sweep in planned)
    try:
        with tqdm(total=total, unit="size", leave=False, disable=context.rank > 0 or not settings.progress) as bar:
            for sweep, group in zip(planned, groups, strict=True):
                bar.set_description(sweep.collective)
                say(table.heading(context, sweep, settings, backend))
                for row in _measure(context, group, sweep, settings):
                    found.results.append(row)
                    say([table.line(row)])
                    bar.update()
                say(table.ending(found.results[-len(sweep.counts) :]))
    except BaseException:
        if found.results:
            results.save(found, settings)
        raise
    with context.shared_refusal():
        if context.rank == 0:
            found.complete = True
            results.save(found, settings)
            results.draw(found, settings)
    return FAULT if any(row.wrong for row in found.results) else 0


def _group(context: RankContext, sweep: Sweep) -> Group | None:
    members = next((members for members in sweep.layout if context.rank in members), None)
    if members is None:
        return None
    return context.world if len(members) == context.size else context.world.subgroup(members)


def _measure(
    context: RankContext, group: Group | None, sweep: Sweep, settings: BenchSettings
) -> Iterator[results.BenchRow]:
    """It yields on rank 0 alone, while the others wait."""
    if group:
        context.connect(group)
    for count in sweep.counts:
        prepared = None
        with context.shared_refusal():
            try:
                prepared = group and Trial(context, group, sweep, count)
            except (MemoryError, RuntimeError) as error:
                raise BadInput(f"{_named(sweep, count)} cannot be allocated on rank {context.rank}: {error}") from error
        try:
            sample = prepared.run(settings) if prepared else Sample()
        except (CommError, BadInput):
            raise
        except Exception as error:  # a bare call raises its framework's own
            raise CommError(f"{sweep.collective} of {units.size(sweep.bytes(count))} failed: {error}") from error
        if samples := context.side_channel.gather(sample, Sample):
            yield results.summarise(sweep, count, samples, context.hosts, settings)


def _named(sweep: Sweep, count: int) -> str:
    return f"-e: {sweep.collective} of {units.size(sweep.bytes(count))}"
