"""The hook. Every command loads this module, and most jobs have no pipeline."""

from __future__ import annotations

from rankwatch import Explanation, Snapshot, Verdict, hookimpl

RANKWATCH_API = 1


@hookimpl
def rankwatch_explain(verdict: Verdict, snapshot: Snapshot) -> Explanation | None:
    """Add the stage and microbatch to a fault in a pipeline."""
    if not any(state.bookmark for state in snapshot.ranks.values()):
        return None
    from rankwatch_pipeline.explain.explanation import explain

    return explain(verdict, snapshot)
