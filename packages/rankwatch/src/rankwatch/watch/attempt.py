"""One world's verdict over time: when a new one replaces it, and when it is withdrawn."""

from __future__ import annotations

from dataclasses import dataclass

from rankwatch.verdict import Verdict
from rankwatch.watch.evidence import Finding
from rankwatch.watch.timings import Timings

_NOTHING = Verdict("none", "")


def identity(verdict: Verdict) -> tuple[object, ...]:
    return verdict.cause, verdict.culprits, verdict.proven


@dataclass
class Attempt:
    """`finding` is what the evidence says now. It is `announced` once it has stood for a moment."""

    timings: Timings
    finding: Finding | None = None
    announced: Verdict | None = None
    stands_since: float = 0.0
    is_live: bool = False
    """The last look found it too. Otherwise it is remembered from before the world fell apart."""
    is_falling: bool = False
    suspicion: Finding | None = None
    """What the verdict would be with little patience. It stands in if the wait is cut short."""

    def update(self, fresh: Finding, *, falling: bool) -> None:
        """`falling`: a call has failed, or a rank has died or been told to. Waits then end without being resolved."""
        self.is_falling = falling
        held = self.finding
        is_named, is_of_shutdown = held is not None and _names_someone(held.verdict), _is_of_shutdown(fresh)
        if falling and self.suspicion and not is_named and (is_of_shutdown or not fresh.verdict.proven):
            best = self.suspicion
        elif held and is_named and is_of_shutdown and not held.verdict.proven:
            best = held
        else:
            best = fresh if held is None or _replaces(fresh.verdict, held.verdict, falling=falling) else held
        if held is None or identity(best.verdict) != identity(held.verdict):
            self.stands_since = fresh.evidence.now
        self.finding, self.is_live = best, identity(best.verdict) == identity(fresh.verdict)

    @property
    def verdict(self) -> Verdict:
        return self.finding.verdict if self.finding else _NOTHING

    @property
    def is_pending(self) -> bool:
        return identity(self.announced or _NOTHING) != identity(self.verdict)

    @property
    def is_hung(self) -> bool:
        return self.verdict.proven and self.has_waiting_ranks

    @property
    def has_waiting_ranks(self) -> bool:
        return self.is_live and bool(self.verdict.waiting)

    def has_news(self, now: float) -> bool:
        patience = self.timings.confirm_provisional if self.verdict.provisional else self.timings.confirm
        if self.is_falling and self.verdict.cause == "unknown":
            patience = self.timings.confirm_unknown
        return self.is_pending and now - self.stands_since >= patience


def _names_someone(verdict: Verdict) -> bool:
    return verdict.cause not in ("none", "unknown")


def _is_of_shutdown(finding: Finding) -> bool:
    """Whether its fault began only after the ranks had been told to end."""
    since = finding.verdict.since
    told = (state.told_to_end_at for state in finding.snapshot.ranks.values())
    return finding.verdict.proven and since is not None and any(at is not None and at < since for at in told)


def _replaces(fresh: Verdict, held: Verdict, *, falling: bool) -> bool:
    if not held.proven:
        cut_short = falling and _names_someone(held) and identity(fresh) != identity(held)
        return fresh.proven or not (cut_short and (held.waiting or fresh.cause == "unknown"))
    if not fresh.proven:
        # A cycle that dissolves with no failure was none, whatever the proof said. Other faults have happened for good.
        return held.cause == "deadlock" and not falling and not fresh.is_fault
    if held.sites and not fresh.sites:
        return False  # the ring has moved on, and less is known now
    same_fault = held.provisional and fresh.heading == held.heading
    return same_fault or fresh.since is None or held.since is None or fresh.since <= held.since
