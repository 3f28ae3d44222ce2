"""Telling a rank that gave up waiting, by a watchdog or a deadline of its own, from one that failed."""

from __future__ import annotations

from rankwatch.diagnose import wait_graph
from rankwatch.snapshot import Ending, RankState, Snapshot
from rankwatch.task import CommTask, State

_SHORTEST = 2.0
"""No job's deadline is shorter, and an ordinary wait seldom is as long."""
_CLEANUP = 10.0


def given_up(snapshot: Snapshot, state: RankState, ending: Ending) -> CommTask | None:
    """The task that a rank had long waited for, if it then ended itself. A crash or a kill is no such end."""
    tasks = (*state.history.unfinished, *_interrupted(state, ending))
    return next((task for task in tasks if _is_long(task, ending) and _ended_because_of(snapshot, task, ending)), None)


def _interrupted(state: RankState, ending: Ending) -> list[CommTask]:
    """Its last call, if a signal handler has just raised in the wait for that."""
    calls = [task for task in state.tasks[-4:] if task.op != "destroy"]
    return [task for task in calls[-1:] if task.state is State.UNOBSERVED and ending.at - task.changed_at < _CLEANUP]


def _is_long(task: CommTask, ending: Ending) -> bool:
    until = min(ending.at, task.changed_at) if task.state is State.UNOBSERVED else ending.at
    return task.awaited_at is not None and until - task.awaited_at >= _SHORTEST and not wait_graph.is_listener(task)


def _ended_because_of(snapshot: Snapshot, task: CommTask, ending: Ending) -> bool:
    on_a_thread = bool(ending.stack) and ending.stack[0].file.endswith("/threading.py")
    if ending.signal or ending.vanished:
        return ending.by_itself or ending.signal == "SIGALRM" or (ending.signal == "SIGABRT" and on_a_thread)
    raised = ending.error
    if task.state is State.UNOBSERVED and not task.stream:
        return True
    # A device's host runs ahead, and may end for reasons of its own. faulthandler's watchdog leaves no stack.
    if wait_graph.holds_up(task) and (task.blocked or on_a_thread or (ending.abnormal and not ending.stack)):
        return raised is None or raised.speaks_of_a_timeout
    # Or else it may have polled the task, which somebody had yet to come to.
    _, missing, doubtful = wait_graph.arrivals(snapshot, task)
    last = ending.stack[-1] if ending.stack else None
    if last is None or not last.is_user or not (missing or doubtful or wait_graph.not_started(snapshot, task)):
        return False
    is_there = any((one.file, one.function) == (last.file, last.function) for one in task.stack)
    is_polled = is_there and ending.abnormal and not (task.is_message or task.stream)
    return is_polled or (raised is not None and raised.speaks_of_a_timeout)
