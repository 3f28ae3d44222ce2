"""When `--on-fault kill` ends a job. It first gives the job every chance to recover, or to end by itself."""

from __future__ import annotations

from rankwatch.watch.timings import WatchTimings
from rankwatch.watch.verdict_state import VerdictState


def should_end(
    state: VerdictState,
    now: float,
    kill_after: float,
    timings: WatchTimings,
    *,
    gone_at: float | None,
    restarts_left: bool,
) -> bool:
    """Return whether a verdict has outlasted its grace. `gone_at` is when the last rank ended, if all have."""
    verdict, stood = state.verdict, now - state.stands_since
    if not verdict.proven:
        return state.has_waiting_ranks and stood >= kill_after
    if gone_at is not None:
        # Only the launcher or a script is left. It may start the ranks again, or have other work.
        return now - gone_at >= timings.restart_grace and verdict.cause != "died"
    if state.is_failing and restarts_left:
        return stood >= timings.restart_grace and bool(verdict.waiting)
    if verdict.cause == "died":
        return stood >= timings.death_grace and bool(verdict.waiting)
    return stood >= (timings.provisional_grace if verdict.provisional or state.is_failing else timings.kill_grace)
