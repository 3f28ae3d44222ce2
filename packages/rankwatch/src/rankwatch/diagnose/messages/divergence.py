"""Words for a divergence, which several rules' faults include."""

from __future__ import annotations

from rankwatch.diagnose import source, wording
from rankwatch.diagnose.divergence import Divergence, Reason
from rankwatch.frameworks import UNEVEN_INPUTS_HINT
from rankwatch.snapshot import Snapshot
from rankwatch.verdict import Detail, Site

ADVICE: dict[Reason, str] = {
    "condition": "Decide this condition on all ranks together, or move the call out of it.",
    "handler": "A rank that catches an exception must still make the others' calls, or tell them to stop.",
    "loop": f"Give every rank the same number of steps, or agree on when to stop ({UNEVEN_INPUTS_HINT}).",
    "unknown": "Every member of a group must make the same calls on it, in the same order.",
}


def action(divergence: Divergence, call: str) -> str:
    """What the rank did, with `call` as the noun: `skipped a collective`."""
    return {
        "added": f"made an extra {call}",
        "skipped": f"skipped a {call}",
        "overran": "stayed in a loop that the others had left",
    }.get(divergence.kind, f"made a different {call}")


def sites(divergence: Divergence) -> tuple[Site, ...]:
    """The lines to read."""
    return wording.sites((divergence.rank, frame) for frame in divergence.lines)


def details(divergence: Divergence, snapshot: Snapshot) -> tuple[Detail, ...]:
    """The source of the line that only one side ran, with the statements that decide it."""
    if divergence.decided is None:
        return ()
    if divergence.is_one_line:
        verb = "decided otherwise at"
    else:
        verb = "did not run" if divergence.kind == "skipped" else "ran"
    title = f"Rank {divergence.rank} {verb}"
    return (source.excerpt(snapshot.sources, title, divergence.decided, divergence.deciders or None),)
