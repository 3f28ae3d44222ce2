"""A replay's calls by op and size, with their measured and predicted times."""

from __future__ import annotations

import contextlib
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from rankwatch_bench.errors import BadInput
from rankwatch_bench.replay.trace import MESSAGES, Trace, TracedCall, notes, used_groups

if TYPE_CHECKING:
    from rankwatch_bench.model import Model, Prediction

FORMAT = 1


class Kind(NamedTuple):
    """What the calls of one row have in common."""

    collective: str
    bytes: int
    dtype: str
    ranks: int

    @classmethod
    def of(cls, call: TracedCall) -> Kind:
        """A call's kind."""
        return cls(call.op, call.bytes, call.dtype, 2 if call.op in MESSAGES else len(call.members))


class Times(NamedTuple):
    """One rank's times for one kind of call."""

    kind: Kind
    median: float
    total: float
    """In one pass."""


class ReplayRow(Struct):
    """The result for one kind of call."""

    collective: str
    bytes: int
    dtype: str
    ranks: int
    calls: int
    """In one pass, of the rank that makes the most."""
    seconds: float | None = None
    total_seconds: float | None = None
    predicted_seconds: float | None = None
    extrapolated: bool = False

    @property
    def kind(self) -> Kind:
        """The row's kind of call."""
        return Kind(self.collective, self.bytes, self.dtype, self.ranks)


class GroupSummary(Struct):
    """A group that the traces use."""

    name: str
    ranks: tuple[int, ...]


class ReplayResults(Struct, kw_only=True):
    """All that `--json` writes."""

    format: int = FORMAT
    replayed: dict[str, int]
    world: int
    dry_run: bool = True
    backend: str | None = None
    transport: str | None = None
    device: str | None = None
    clock: str | None = None
    passes: int = 0
    seconds: float | None = None
    predicted_seconds: float | None = None
    groups: list[GroupSummary]
    notes: list[str]
    results: list[ReplayRow]


def outline(traces: Sequence[Trace]) -> ReplayResults:
    """The results without times."""
    most: Counter[Kind] = Counter()
    for trace in traces:
        most |= _kinds(trace)
    return ReplayResults(
        replayed=dict(Counter(call.op for call in traces[0].calls)),
        world=len(traces),
        groups=[GroupSummary(group.label, group.members) for group in used_groups(traces)],
        notes=notes(traces),
        results=[ReplayRow(*kind, calls) for kind, calls in sorted(most.items())],
    )


def times(calls: Sequence[TracedCall], passes: Sequence[Sequence[float]]) -> list[Times]:
    """One rank's median times for each kind of call."""
    kinds = {call: Kind.of(call) for call in set(calls)}
    indexes: dict[Kind, list[int]] = defaultdict(list)
    for index, call in enumerate(calls):
        indexes[kinds[call]].append(index)
    return [
        Times(
            kind,
            statistics.median(seconds[index] for seconds in passes for index in own),
            statistics.median(sum(seconds[index] for index in own) for seconds in passes),
        )
        for kind, own in indexes.items()
    ]


def add_times(results: ReplayResults, by_rank: Sequence[Sequence[Times]], passes: Sequence[Sequence[float]]) -> None:
    """Fill in the measured times. A row has the mean over its ranks, and a pass lasts as long as its slowest rank."""
    found: dict[Kind, list[Times]] = defaultdict(list)
    for own in by_rank:
        for entry in own:
            found[entry.kind].append(entry)
    for row in results.results:
        row.seconds = statistics.fmean(entry.median for entry in found[row.kind])
        row.total_seconds = statistics.fmean(entry.total for entry in found[row.kind])
    results.dry_run, results.passes = False, len(passes[0])
    results.seconds = statistics.median(map(max, zip(*passes, strict=True)))


def add_prediction(results: ReplayResults, traces: Sequence[Trace], model: Model, ranks_per_host: int | None) -> None:
    """Fill in a model's times. A pass takes as long as the slowest rank's calls, one after another."""
    predictions: dict[TracedCall, Prediction | None] = {}
    by_kind: dict[Kind, list[Prediction]] = defaultdict(list)
    totals, unknown = [], set()
    for trace in traces:
        total = 0.0
        for call, count in Counter(trace.calls).items():
            if call.op in MESSAGES or call not in predictions:
                predictions[call] = _predict(model, trace.rank, call, ranks_per_host)
            if prediction := predictions[call]:
                by_kind[Kind.of(call)].append(prediction)
                total += prediction.seconds * count
            else:
                unknown.add(call.op)
        totals.append(total)
    if unknown and not any(kind.ranks > 1 for kind in by_kind):
        raise BadInput(f"--model has measured none of the trace's collectives: {', '.join(sorted(unknown))}")
    for row in results.results:
        if own := by_kind[row.kind]:
            row.predicted_seconds = statistics.fmean(prediction.seconds for prediction in own)
            row.extrapolated = any(prediction.extrapolated for prediction in own)
    results.predicted_seconds = max(totals)
    if unknown:
        results.notes.append(f"the prediction leaves out what the model has not measured: {', '.join(sorted(unknown))}")


def _predict(model: Model, rank: int, call: TracedCall, ranks_per_host: int | None) -> Prediction | None:
    from rankwatch_bench.model import NotMeasured, Prediction

    members = (rank, call.members[call.peer]) if call.op in MESSAGES else call.members
    if len(members) == 1:
        return Prediction(0.0)
    together = ranks_per_host and max(Counter(member // ranks_per_host for member in members).values())
    for collective in ("send", "sendrecv") if call.op in MESSAGES else (call.op,):
        with contextlib.suppress(NotMeasured):
            return model.predict(collective, len(members), call.bytes, together)
    return None


def _kinds(trace: Trace) -> Counter[Kind]:
    kinds: Counter[Kind] = Counter()
    for call, count in Counter(trace.calls).items():
        kinds[Kind.of(call)] += count
    return kinds
