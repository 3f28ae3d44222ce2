"""Words for a snapshot in which no rule has found a fault."""

from __future__ import annotations

from collections.abc import Iterable

from rankwatch.snapshot import Snapshot
from rankwatch.text import ranks
from rankwatch.verdict import Verdict


def healthy(snapshot: Snapshot, notes: Iterable[str]) -> Verdict:
    """The verdict where every rule has run."""
    seen = len(snapshot.ranks)
    among = ranks(snapshot.ranks) if seen == snapshot.size else f"the {seen} of {snapshot.size} ranks that were seen"
    return Verdict("none", f"no fault in {among}", notes=tuple(notes))


def rule_failed(failure: str) -> Verdict:
    """The verdict where a rule has been switched off."""
    advice = "The other rules have found none. Report this error to the rule's authors."
    return Verdict("unknown", f"a fault cannot be ruled out, as {failure}", advice=advice)
