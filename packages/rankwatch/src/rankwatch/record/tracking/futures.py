"""Probes that read a Work's future."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rankwatch.interrupts import ignoring
from rankwatch.record.recorder import Probe
from rankwatch.record.tracking.plans import CallPlan
from rankwatch.task import State


class FutureProbes:
    """Makes probes from futures that have `done()` and `value()`, and learns which kinds of call have none.

    `future_of(work)` gives the future of a call on the host, and `result_of(work)` the one that NCCL's watchdog
    completes, whose value is 0 for success. Each raises RuntimeError if there is none.
    """

    def __init__(self, future_of: Callable[[Any], Any], result_of: Callable[[Any], Any]) -> None:
        self._future_of = future_of
        self._result_of = result_of
        self._futureless: set[tuple[str, str]] = set()

    def of(self, plan: CallPlan, work: Any) -> Probe | None:
        """A probe for the call behind a Work, or None."""
        kind = (plan.backend, plan.call.op)
        if work is not None and kind not in self._futureless and (plan.has_result or not plan.is_on_nccl):
            with ignoring(RuntimeError):  # NCCL's ordinary future is complete as soon as the call is queued
                future = (self._result_of if plan.is_on_nccl else self._future_of)(work)
                return None if future is None else functools.partial(_state_of, future, plan.is_on_nccl)
            self._futureless.add(kind)
        return None


def _state_of(future: Any, is_result: bool) -> State | None:
    if not future.done():
        return None
    with ignoring(Exception):
        value = future.value()
        return State.FAILED if is_result and int(value) else State.FINISHED
    return State.FAILED
