"""From the ranks' traces to calls that are sure to pair, and from those to what a backend can run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rankwatch.backend import REDUCING, Support
from rankwatch_bench.collectives import WIDTHS
from rankwatch_bench.errors import BadInput
from rankwatch_bench.replay import groups, journals, verdicts
from rankwatch_bench.replay.et import files, reader
from rankwatch_bench.replay.lost_groups.candidates import Assumption
from rankwatch_bench.replay.simulation import Simulation
from rankwatch_bench.replay.trace import FaultyTraces, Trace, TracedCall, notes

_MOST_TAGS = 32768


@dataclass(frozen=True)
class Source:
    """Where the traces are, and the flags that say how to read them."""

    kind: str
    path: Path
    groups: Sequence[tuple[int, ...]] = ()
    assumptions: Sequence[Assumption] = ()
    blocking: bool = False


def read(source: Source, progress: bool = False) -> list[Trace]:
    """Every rank's trace, from either format."""
    if source.kind == "journal":
        return journals.read_all(source.path)
    return reader.read_all(files.by_rank(source.path), progress)


def inputs(source: Source) -> Iterable[Path]:
    """The files that are read."""
    if source.kind == "journal":
        return (source.path, *source.path.glob("attempts/*/*"), *(source.path / name for name in files.OF_A_RUN))
    return files.by_rank(source.path).values()


def check(traces: Sequence[Trace], source: Source) -> None:
    """Complete every call, and make sure that all pair. It raises FaultyTraces or BadInput."""
    groups.check_world(traces, source.path)
    doubt = groups.settle(traces, source.groups, source.assumptions)
    if not any(trace.calls for trace in traces):
        raise BadInput(f"{source.path} holds no communication, so there is nothing to replay")
    simulation = Simulation(traces)
    simulation.run()
    if (verdict := verdicts.judge(simulation)).is_fault:
        inferred = [doubt] if doubt else [note for note in notes(traces) if " group" in note]
        raise FaultyTraces(replace(verdict, proven=verdict.proven and not doubt, notes=(*verdict.notes, *inferred)))
    for trace in traces:
        trace.note("the reduce op is lost, and sum is assumed", _lacks_reduce_op)
        trace.rewrite(lambda call: call.but(reduce_op="sum") if _lacks_reduce_op(call) else call)
    if source.blocking:
        for trace in traces:
            trace.rewrite(lambda call: call.but(wait=0))
        _simulate_again(traces)


def adapt(traces: Sequence[Trace], support: Support) -> None:
    """Replace what the backend lacks by something that moves the same bytes."""
    tags = {call.tag for trace in traces for call in set(trace.calls)}
    if tags != {0} and not (support.tags and min(tags) >= 0 and max(tags) < _MOST_TAGS):
        for trace in traces:
            trace.note(f"{support.transport} cannot carry these tags, so messages pair by order", lambda call: call.tag)
            trace.rewrite(lambda call: call.but(tag=0))
        _simulate_again(traces)
    for trace in traces:
        changed = {call: _supported(trace, support, call) for call in dict.fromkeys(trace.calls)}
        for call, count in Counter(trace.calls).items():
            if lack := support.lack(call.op, call.dtype, call.reduce_op):
                instead = " of ".join(filter(None, (changed[call].reduce_op, changed[call].dtype)))
                trace.notes[f"{support.transport} lacks {lack}, which runs as {instead}"] += count
        trace.rewrite(changed.__getitem__)


def _lacks_reduce_op(call: TracedCall) -> bool:
    return call.op in REDUCING and not call.reduce_op


def _simulate_again(traces: Sequence[Trace]) -> None:
    """With no wait certain it cannot stop short, and puts off those that the change has made impossible."""
    for trace in traces:
        trace.rewrite(lambda call: call.but(wait_is_certain=False))
    Simulation(traces, takes_any_message=True).run()


def _supported(trace: Trace, support: Support, call: TracedCall) -> TracedCall:
    if not support.lack(call.op, call.dtype, call.reduce_op):
        return call
    width = WIDTHS.get(call.dtype, 0)
    narrower = sorted((dtype for dtype in WIDTHS if WIDTHS[dtype] <= width), key=lambda d: (-WIDTHS[d], d == "bool"))
    for dtype in (call.dtype, *narrower):
        for reduce_op in (call.reduce_op, "sum" * bool(call.reduce_op)):
            if not support.lack(call.op, dtype, reduce_op):
                scale = width // WIDTHS[dtype]
                send, recv = (tuple(n * scale for n in splits) for splits in (call.send_splits, call.recv_splits))
                return call.but(
                    dtype=dtype, reduce_op=reduce_op, count=call.count * scale, send_splits=send, recv_splits=recv
                )
    lack = support.lack(call.op, call.dtype, call.reduce_op)
    raise BadInput(
        f"{trace.name(call)} cannot run: {support.transport} does not support {lack}; see `rankwatch backends`"
    )
