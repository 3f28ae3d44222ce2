"""The explanation: whose pipeline, each rank's position, and the plan around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain

from rankwatch import Explanation, Snapshot, State, Verdict
from rankwatch.text import ranks
from rankwatch_pipeline import table
from rankwatch_pipeline.explain import plan_errors, wording
from rankwatch_pipeline.explain.positions import Position, position, was_caught
from rankwatch_pipeline.plan import TOPIC

_MOST_COLUMNS = 6
_MOST_SENTENCES = 3
_MOST_ERRORS_SHOWN = 3
_MOST_ERRORS = 100
_REACH = 3


def explain(verdict: Verdict, snapshot: Snapshot) -> Explanation | None:
    """Where in its pipeline's schedule a fault lies, or None if it has nothing to do with one."""
    if not (reference := _reference(verdict, snapshot)) or not (plan := reference.plan):
        return None
    members = [position(snapshot, rank) for rank in reference.pipeline]
    members = [Position(m.rank, "elsewhere") if m.plan and m.pipeline != reference.pipeline else m for m in members]
    blamed = frozenset(verdict.culprits)
    culprits = sorted((one for one in members if one.rank in blamed), key=lambda one: not one.is_inside)
    focus = culprits[0] if culprits else reference
    differences = plan_errors.disagreements(members, reference.iteration)
    errors = () if differences else plan_errors.errors(members)
    sizes = f"{plan.stages:,} stages, {plan.microbatches:,} microbatches"
    lines = [f"{plan.schedule} on {ranks(reference.pipeline)}, iteration {reference.iteration:,}: {sizes}."]
    lines += [wording.sentence(snapshot, one) for one in culprits[:_MOST_SENTENCES] or [reference]]
    is_over = all(not one.is_inside or was_caught(snapshot, one) for one in members)
    lines += ["Every rank has left the schedule since, so the fault may lie elsewhere."] * is_over
    lines += differences
    if errors:
        own_numbers = "" if reference.pipeline == tuple(range(len(members))) else ", by ranks within the pipeline"
        lines.append(f"The schedule itself has {len(errors):,} error{'s' * (len(errors) > 1)}{own_numbers}:")
        lines += [f"- {error}" for error in errors[:_MOST_ERRORS_SHOWN]]
    lines.append("Each rank's place (! a culprit, > another rank):")
    facts = {
        "schedule": plan.schedule,
        "stages": plan.stages,
        "microbatches": plan.microbatches,
        **focus.facts(),
        "positions": [one.facts() for one in members],
        "disagreements": differences,
        "errors": [asdict(error) for error in errors[:_MOST_ERRORS]],
    }
    brief = wording.brief(plan.schedule, focus) if (culprits or not blamed) and not is_over else ""
    return Explanation(TOPIC, brief, tuple(lines), *_table(members, focus, reference, blamed), facts)


def _reference(verdict: Verdict, snapshot: Snapshot) -> Position | None:
    """A rank in the middle of a schedule: a culprit, or one of a culprit's pipeline, or one that waits.

    There is none where the fault has nothing to do with a pipeline.
    """
    culprits = frozenset(verdict.culprits)
    marks = {state.bookmark.ranks for state in snapshot.ranks.values() if state.bookmark}
    peers = sorted({rank for pipeline in marks if not culprits.isdisjoint(pipeline) for rank in pipeline})
    called = (rank for row in verdict.calls for rank in row.ranks)
    candidates = dict.fromkeys(chain(verdict.culprits, peers, verdict.waiting, called))
    for rank in candidates:
        at = position(snapshot, rank)
        if at.is_inside and rank in at.pipeline and not _is_past(snapshot, at):
            return at
    return None


def _is_past(snapshot: Snapshot, at: Position) -> bool:
    """It caught what the schedule raised, and has gone on to other calls."""
    if not was_caught(snapshot, at):
        return False
    state = snapshot.ranks[at.rank]
    since = state.bookmark.moved_at if state.bookmark else 0.0
    later = (task for task in reversed(state.tasks) if task.issued_at > since and task.op != "destroy")
    return any(task.state is State.FINISHED for task in later)


def _table(members: Sequence[Position], focus: Position, reference: Position, blamed: frozenset[int]) -> table.Table:
    centre = next(index for index, one in enumerate(members) if one.rank == focus.rank)
    nearest = sorted(range(len(members)), key=lambda index: abs(index - centre))[:_MOST_COLUMNS]
    shown = [members[index] for index in sorted(nearest)]
    placed = [replace(one, step=0) if one.state == "preparing" else one for one in shown if one.cells]
    places = [(one.rank, one.step) for one in placed if one.step is not None]
    middle = next((step for one in (focus, reference) for rank, step in places if rank == one.rank), 0)
    steps = table.around([middle], _REACH, max(len(one.cells) for one in shown)) | {step for _, step in places}
    marks = ([place for place in places if (place[0] in blamed) == is_blamed] for is_blamed in (False, True))
    rows, marked, at_fault = table.build({one.rank: one.cells for one in shown}, steps, *marks)
    if any(one.action and one.step is None for one in shown):
        rows += (("at", *(one.action or "" for one in shown)),)
    if len({one.iteration for one in shown if one.plan}) > 1:
        rows += (("iteration", *(f"{one.iteration:,}" if one.plan else "" for one in shown)),)
    rows += (("state", *("raised" if one.raised and one.rank in blamed else one.state for one in shown)),)
    unplaced = blamed - {rank for rank, _ in places}
    at_fault += tuple((len(rows) - 1, column) for column, one in enumerate(shown, 1) if one.rank in unplaced)
    return table.Table(rows, marked, at_fault)
