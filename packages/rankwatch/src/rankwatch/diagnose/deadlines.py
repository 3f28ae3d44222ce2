"""Telling a rank that gave up waiting, by a watchdog or a deadline of its own, from one that failed."""

from __future__ import annotations

import re

from rankwatch.diagnose import waits
from rankwatch.snapshot import Ending, RankState
from rankwatch.task import CommTask, State

_SHORTEST = 2.0
"""No job's deadline is shorter, and an ordinary wait seldom is as long."""
_TIMEOUT = re.compile(r"timed?[ _-]?out|deadline|watchdog|gave up|giving up", re.IGNORECASE)


def given_up(state: RankState, ending: Ending) -> CommTask | None:
    """The task that a rank had long waited for, if it then ended itself. A crash or a kill is no such end."""
    tasks = (*state.history.unfinished, *_cut_short(state))
    return next((task for task in tasks if _is_long(task, ending) and _is_over_it(task, ending)), None)


def _cut_short(state: RankState) -> list[CommTask]:
    """Its last call, if a signal handler has raised in the wait for that."""
    calls = [task for task in state.tasks[-4:] if task.op != "destroy"]
    return [task for task in calls[-1:] if task.state is State.UNOBSERVED]


def _is_long(task: CommTask, ending: Ending) -> bool:
    until = min(ending.at, task.changed_at) if task.state is State.UNOBSERVED else ending.at
    return task.awaited_at is not None and until - task.awaited_at >= _SHORTEST and not waits.is_listener(task)


def _is_over_it(task: CommTask, ending: Ending) -> bool:
    if ending.signal or ending.vanished:
        on_a_thread = bool(ending.stack) and ending.stack[0].file.endswith("/threading.py")
        return ending.by_itself or ending.signal == "SIGALRM" or (ending.signal == "SIGABRT" and on_a_thread)
    raised = ending.raised if ending.raised and ending.raised.type != "SystemExit" else None
    if (raised and _TIMEOUT.search(str(raised))) or (task.state is State.UNOBSERVED and not task.stream):
        return True
    if waits.holds_up(task):
        return raised is None
    # It polled the task, and ended in the function that had issued it.
    last = ending.stack[-1] if ending.stack else None
    is_there = last is not None and any((one.file, one.function) == (last.file, last.function) for one in task.stack)
    return is_there and last is not None and last.is_user and ending.abnormal and not (task.is_message or task.stream)
