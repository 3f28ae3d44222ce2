"""`rankwatch replay` from end to end: as a dry run, in the process that starts ranks, and in each rank."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from rankwatch_bench import outputs
from rankwatch_bench.errors import BadInput
from rankwatch_bench.job import launch
from rankwatch_bench.job.context import RankContext
from rankwatch_bench.replay import plan, report, results
from rankwatch_bench.replay.et import files, reader
from rankwatch_bench.replay.replayer import Replayer
from rankwatch_bench.replay.results import ReplayResults, Times
from rankwatch_bench.replay.trace import FaultyTraces, PackedTrace, Trace, TracedGroup, used_groups


@dataclass(frozen=True)
class ReplaySettings:
    """The flags of `rankwatch replay` that say what to replay and write."""

    source: plan.Source
    passes: int
    warmup: int
    model: str | None
    ranks_per_host: int | None
    progress: bool
    json: Path | None


def replay(settings: ReplaySettings, options: launch.LaunchOptions, dry_run: bool) -> int:
    """Check the traces, replay them unless it is a dry run, and return the exit status."""
    backend = "" if dry_run else launch.offer_for(options).name
    if not dry_run and options.nproc is None:
        return launch.run_as_rank(options, functools.partial(_as_launched, settings, backend))
    _check_output(settings)
    try:
        traces = plan.read(settings.source, settings.progress)
        plan.check(traces, settings.source)
    except FaultyTraces as fault:
        report.show_fault(fault.verdict, settings.json)
        return launch.FAULT
    if options.nproc not in (None, len(traces)):
        raise BadInput(f"--nproc {options.nproc}: {_size_of(settings, len(traces))}")
    outline = _outline(traces, settings)  # a bad model is refused before any rank starts
    if dry_run:
        report.show(outline, settings.json)
        return 0
    works = [functools.partial(_replay, settings, backend, () if trace.rank else traces) for trace in traces]
    return launch.start(options, works)


def _as_launched(settings: ReplaySettings, backend: str, context: RankContext) -> int:
    """Each rank reads its own execution trace, which may lie on its own host's disk."""
    source = settings.source
    own: list[Trace] = []
    status = 0
    with context.shared_refusal():
        if context.rank == 0:
            _check_output(settings)
        if source.kind == "et":
            found = files.by_rank(source.path)
            if max(found) >= context.size:
                raise BadInput(
                    f"the launcher has started {context.size} ranks, and {_size_of(settings, max(found) + 1)}"
                )
            own = [reader.read(context.rank, found[context.rank])] if context.rank in found else []
    packed = context.side_channel.gather(list(map(PackedTrace.of, own)), list[PackedTrace])
    traces = [trace.unpacked() for of_rank in packed for trace in of_rank]
    with context.shared_refusal():
        if context.rank == 0:
            try:
                traces = traces or plan.read(source)
                plan.check(traces, source)
            except FaultyTraces as fault:
                report.show_fault(fault.verdict, settings.json)
                status = launch.FAULT
            if not status and len(traces) != context.size:
                raise BadInput(f"the launcher has started {context.size} ranks, and {_size_of(settings, len(traces))}")
    return context.side_channel.broadcast(status, int) or _replay(settings, backend, traces, context)


def _replay(settings: ReplaySettings, backend: str, traces: Sequence[Trace], context: RankContext) -> int:
    """Only rank 0 is given the traces."""
    with context.shared_refusal():
        if traces:
            plan.adapt(traces, context.support)
            found = _outline(traces, settings)
    trace = context.side_channel.scatter(list(map(PackedTrace.of, traces)), PackedTrace).unpacked()
    groups = context.side_channel.broadcast(used_groups(traces), list[TracedGroup])
    with context.shared_refusal():
        replayer = Replayer(context, trace)
    replayer.connect(groups)
    tqdm.monitor_interval = 0  # its thread would wake in the middle of a pass
    is_shown = context.rank == 0 and settings.progress
    rounds = tqdm(range(settings.warmup + settings.passes), unit="pass", leave=False, disable=not is_shown)
    passes = [replayer.run_pass() for _ in rounds][settings.warmup :]
    times = context.side_channel.gather(results.times(trace.calls, [seconds for seconds, _ in passes]), list[Times])
    totals = context.side_channel.gather([total for _, total in passes], list[float])
    with context.shared_refusal():
        if traces:
            results.add_times(found, times, totals)
            found.backend, found.transport = backend, context.support.transport
            found.device, found.clock = context.device, context.clock.name
            report.show(found, settings.json)
    return 0


def _check_output(settings: ReplaySettings) -> None:
    outputs.check("--json", path := settings.json)
    if path and path.is_file() and any(path.samefile(file) for file in plan.inputs(settings.source) if file.exists()):
        raise BadInput(f"--json {path} is part of --trace-path. Choose another name for the results")


def _outline(traces: Sequence[Trace], settings: ReplaySettings) -> ReplayResults:
    found = results.outline(traces)
    if settings.model is not None:
        from rankwatch_bench import model

        results.add_prediction(found, traces, model.load(settings.model), settings.ranks_per_host)
    return found


def _size_of(settings: ReplaySettings, size: int) -> str:
    return f"the job in {settings.source.path} had {size} rank{'s' * (size > 1)}. A replay needs as many"
