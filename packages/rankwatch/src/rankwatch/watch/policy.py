"""When `--on-fault kill` ends a job. It first gives the job every chance to recover, or to end by itself."""

from __future__ import annotations

from rankwatch.watch.watchdog import Case

_GRACE = 3.0
_PROVISIONAL_GRACE = 10.0
_DEATH_GRACE = 10.0
_RESTART_GRACE = 60.0


def should_end(case: Case, now: float, kill_after: float | None) -> bool:
    attempt = case.attempt
    verdict, stood = attempt.verdict, now - attempt.stands_since
    seats = case.seats.values()
    if not verdict.proven:
        return kill_after is not None and attempt.is_live and bool(verdict.waiting) and stood >= kill_after
    if all(seat.process.gone_at is not None for seat in seats):
        # Only the launcher or a script is left. It may start the ranks again, or have other work.
        return now - max(seat.process.gone_at or 0.0 for seat in seats) >= _RESTART_GRACE and verdict.cause != "died"
    if attempt.is_falling and any(seat.process.info.restarts_left for seat in seats):
        return stood >= _RESTART_GRACE and bool(verdict.waiting)
    if verdict.cause == "died":
        # The survivors may be saving a checkpoint, or be about to form a new world.
        return stood >= _DEATH_GRACE and bool(verdict.waiting)
    return stood >= (_PROVISIONAL_GRACE if verdict.provisional or attempt.is_falling else _GRACE)
