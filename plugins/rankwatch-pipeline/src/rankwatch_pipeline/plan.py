"""What a rank leaves in its journal: its own row of the schedule, and its place in it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import NamedTuple

TOPIC = "pipeline"
FORMAT = 1

PHASES = ("preparing", "waiting", "running", "loss", "after", "finished")
"""Their numbers are stored, so new ones go at the end."""
PREPARING, WAITING, RUNNING, LOSS, AFTER, FINISHED = range(len(PHASES))


@dataclass(frozen=True)
class Plan:
    """One rank's row of a schedule, with the schedule's sizes."""

    schedule: str
    stages: int
    microbatches: int
    row: int
    """Which of the pipeline's ranks this is."""
    actions: str = ""
    """Cells with commas between. Empty where the schedule lists none."""
    has_backward: bool = True
    is_program: bool = False
    """The framework runs this very list. Otherwise the list describes a loop."""
    lockstep: bool = False
    format: int = FORMAT

    def text(self) -> str:
        """The JSON that the journal holds."""
        return json.dumps(asdict(self), separators=(",", ":"))


class Place(NamedTuple):
    """The numbers of a bookmark. What is not known is `kinds.NONE`."""

    iteration: int
    """How many times the process has begun a schedule."""
    phase: int
    step: int
    kind: int
    stage: int
    microbatch: int
    has_raised: int
