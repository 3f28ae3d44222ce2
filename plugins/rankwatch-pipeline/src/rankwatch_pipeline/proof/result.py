"""What the checker finds, and its report."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from rankwatch_pipeline import table
from rankwatch_pipeline.errors import InvalidSchedule
from rankwatch_pipeline.schedule import Schedule

FORMAT = 1

_REACH = 2
_MOST_RANKS = 8


@dataclass(frozen=True)
class Problem:
    """One error or warning, at a rank and step that count from 0. Only a stage that is on no rank has neither."""

    rank: int | None
    step: int | None
    action: str
    code: str
    """range, placement, duplicate, missing, order, pairing, cycle, lockstep or sharding"""
    reason: str

    def __str__(self) -> str:
        place = f"rank {self.rank}, step {self.step}" if self.rank is not None else ""
        return ": ".join(filter(None, (", ".join(filter(None, (place, self.action))), self.reason)))


@dataclass(frozen=True, repr=False)
class Result:
    """The outcome of `check`. It is true if the schedule is valid, and its `str` is the report.

    if not (result := check(schedule)):
        print(result)
    """

    schedule: Schedule
    errors: tuple[Problem, ...]
    warnings: tuple[Problem, ...] = ()
    """What is wrong only under FSDP, or with some settings."""

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return not self.errors

    def raise_if_invalid(self) -> None:
        """Raise InvalidSchedule, with the report, if there is an error."""
        if self.errors:
            raise InvalidSchedule(str(self))

    def to_dict(self) -> dict[str, object]:
        """What `--json` prints."""
        sizes = {name: getattr(self.schedule, name) for name in ("name", "ranks", "stages", "microbatches")}
        problems = {"errors": [*map(asdict, self.errors)], "warnings": [*map(asdict, self.warnings)]}
        return {"format": FORMAT, "valid": self.ok, **sizes, "comms": self.schedule.has_comms, **problems}

    @property
    def places(self) -> list[table.RankStep]:
        """The rank and step of each error that has them."""
        return [(error.rank, error.step) for error in self.errors if error.rank is not None and error.step is not None]

    @property
    def findings(self) -> list[str]:
        """A line for each error and warning."""
        return [*(f"error: {error}" for error in self.errors), *(f"warning: {warning}" for warning in self.warnings)]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"Result(ok={self.ok}, errors={len(self.errors)}, warnings={len(self.warnings)})"

    def __str__(self) -> str:
        count = len(self.errors)
        verdict = f"{count:,} error{'s' * (count != 1)} in" if count else "valid:"
        lines = [f"{verdict} {self.schedule.headline}", *(f"  {line}" for line in self.findings)]
        if places := self.places:
            ranks = range(self.schedule.ranks) if self.schedule.ranks <= _MOST_RANKS else sorted(dict(places))
            steps = {step for _, step in places}
            steps |= table.around(steps, _REACH, self.schedule.steps)
            marked = ["The table is too large to print. `rankwatch schedule show --ranks --steps` shows a part."]
            if len(ranks) * len(steps) <= table.MOST_CELLS:
                marked = table.build({rank: self.schedule.row(rank) for rank in ranks}, steps, blamed=places).lines()
            lines += ["", *(f"  {line}" for line in marked)]
        return "\n".join(lines)
