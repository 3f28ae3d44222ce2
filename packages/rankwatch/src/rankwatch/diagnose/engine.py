"""Asking every rule, and choosing among their answers."""

from __future__ import annotations

import math
from dataclasses import replace

from rankwatch.diagnose.gc_pause import gc_paused
from rankwatch.plugins import Plugins
from rankwatch.snapshot import Snapshot
from rankwatch.text import ranks
from rankwatch.verdict import CAUSES, Coverage, Explanation, Process, Verdict

_BROKEN_RULE = "The other rules have found none. Report this error to the rule's authors."


@gc_paused()
def judge(snapshot: Snapshot, plugins: Plugins, stored: tuple[Explanation, ...] = ()) -> Verdict:
    """The `stored` explanations stand in for those of plugins that are not installed."""
    found: list[Verdict] = plugins.call("rankwatch_diagnose", expect=Verdict, snapshot=snapshot)
    seen = len(snapshot.ranks)
    among = ranks(snapshot.ranks) if seen == snapshot.size else f"the {seen} of {snapshot.size} ranks that were seen"
    healthy = Verdict("none", f"no fault in {among}", notes=tuple(note for one in found for note in one.notes))
    if failures := plugins.failures("rankwatch_diagnose"):
        healthy = Verdict("unknown", f"a fault cannot be ruled out, as {failures[0]}", advice=_BROKEN_RULE)
    verdict = min(filter(lambda v: v.is_fault, found), key=precedence, default=healthy)
    culprits = [snapshot.ranks[rank] for rank in verdict.culprits if rank in snapshot.ranks]
    verdict = replace(
        verdict,
        coverage=Coverage(snapshot.size, seen),
        processes=tuple(Process(state.rank, state.host, state.pid) for state in culprits),
    )
    return _explained(verdict, snapshot, plugins, stored) if verdict.is_fault else verdict


def _explained(verdict: Verdict, snapshot: Snapshot, plugins: Plugins, stored: tuple[Explanation, ...]) -> Verdict:
    fresh = plugins.call("rankwatch_explain", expect=Explanation, verdict=verdict, snapshot=snapshot)
    explanations = tuple({one.topic: one for one in (*stored, *fresh)}.values())
    briefs = "".join(f" ({one.brief})" for one in explanations if one.brief)
    return replace(verdict, summary=verdict.summary + briefs, explanations=explanations)


def precedence(verdict: Verdict) -> tuple[bool, bool, float, int]:
    """Proof beats a clock and a name beats none; then the earliest fault wins."""
    order = CAUSES.index(verdict.cause) if verdict.cause in CAUSES else len(CAUSES)
    return not verdict.proven, verdict.cause == "unknown", math.inf if verdict.since is None else verdict.since, order
