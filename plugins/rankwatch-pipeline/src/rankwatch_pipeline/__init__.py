"""Checks and draws pipeline schedules, and names the stage and microbatch of a fault."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankwatch_pipeline.errors import BadInput, InvalidSchedule
    from rankwatch_pipeline.picture import draw
    from rankwatch_pipeline.proof.check import check
    from rankwatch_pipeline.proof.result import Problem, Result
    from rankwatch_pipeline.schedule import Schedule
    from rankwatch_pipeline.sources import load
    from rankwatch_pipeline.timing import Timeline, timeline
else:
    # Any Python of a watched job may import this file, and a rank needs none of these.
    _HOMES = {
        "BadInput": "errors",
        "InvalidSchedule": "errors",
        "Problem": "proof.result",
        "Result": "proof.result",
        "Schedule": "schedule",
        "Timeline": "timing",
        "check": "proof.check",
        "draw": "picture",
        "load": "sources",
        "timeline": "timing",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "BadInput",
    "InvalidSchedule",
    "Problem",
    "Result",
    "Schedule",
    "Timeline",
    "check",
    "draw",
    "load",
    "timeline",
]
