"""Joining a fault's facts and its words into a verdict."""

from __future__ import annotations

from collections.abc import Iterable

from rankwatch.diagnose import source, wording
from rankwatch.diagnose.fault import Fault
from rankwatch.snapshot import Snapshot
from rankwatch.stack import Stack, innermost
from rankwatch.task import CommTask
from rankwatch.verdict import CallId, CallRow, Detail, Site, Verdict


def verdict(
    fault: Fault,
    summary: str,
    *,
    about: CommTask | None = None,
    sites: tuple[Site, ...] = (),
    calls: Iterable[CallRow] = (),
    details: Iterable[Detail] = (),
    advice: str = "",
    hosts: tuple[str, ...] = (),
) -> Verdict:
    """The verdict on a fault. `about` is the call that its heading names."""
    return Verdict(
        fault.cause,
        summary,
        proven=fault.proven,
        culprits=fault.culprits,
        sites=sites,
        since=fault.since,
        provisional=fault.provisional,
        waiting=fault.waiting,
        heading=wording.heading(about) if about else "",
        call_id=CallId.of(about) if about else None,
        calls=tuple(calls),
        details=tuple(details),
        advice=advice,
        hosts=hosts,
    )


def excerpt(snapshot: Snapshot, title: str, stack: Stack) -> tuple[Detail, ...]:
    """The source at a stack's innermost line, or nothing for an empty stack."""
    frame = innermost(stack)
    return (source.excerpt(snapshot.sources, title, frame),) if frame else ()


def noting_a_tie(advice: str, is_tie: bool) -> str:
    """The advice, after a sentence on why both sides are named if they are."""
    return f"The evidence cannot pick a side, so both are named. {advice}" if is_tie else advice
