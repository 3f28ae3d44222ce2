"""When `--on-fault kill` ends a job. It first gives the job every chance to recover, or to end by itself."""

from __future__ import annotations

from rankwatch.watch.attempt import Attempt


def should_end(attempt: Attempt, now: float, kill_after: float, *, gone_at: float | None, restarts_left: bool) -> bool:
    """`gone_at` is when the last rank's process ended, if all have."""
    verdict, stood = attempt.verdict, now - attempt.stands_since
    if not verdict.proven:
        return attempt.is_live and bool(verdict.waiting) and stood >= kill_after
    if gone_at is not None:
        # Only the launcher or a script is left. It may start the ranks again, or have other work.
        return now - gone_at >= attempt.timings.restart_grace and verdict.cause != "died"
    if attempt.is_falling and restarts_left:
        return stood >= attempt.timings.restart_grace and bool(verdict.waiting)
    if verdict.cause == "died":
        # The survivors may be saving a checkpoint, or be about to form a new world.
        return stood >= attempt.timings.death_grace and bool(verdict.waiting)
    return stood >= (
        attempt.timings.provisional_grace if verdict.provisional or attempt.is_falling else attempt.timings.kill_grace
    )
