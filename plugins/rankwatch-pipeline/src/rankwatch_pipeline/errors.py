"""What this package raises."""

from rankwatch import RankwatchError


class BadInput(RankwatchError, ValueError):
    """What was given is no schedule. Each line of the message names a place and a cause."""


class InvalidSchedule(RankwatchError, ValueError):
    """A schedule has errors. The message is the checker's report."""
