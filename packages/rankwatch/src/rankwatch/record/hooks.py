"""The recorder's calls to plugins."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from rankwatch.errors import CommError
from rankwatch.frameworks import device_error
from rankwatch.journal.layout import Record
from rankwatch.record.sites import message_of
from rankwatch.task import CommTask, GroupInfo


class HookCaller(Protocol):
    """What the recorder needs of `rankwatch.plugins.Plugins`."""

    def implements(self, hook: str) -> bool:
        """Whether any plugin has the hook."""

    @property
    def call(self) -> Callable[..., list[Any]]:
        """Calls a hook, by its name, and returns the results."""


class Hooks:
    """Tells the plugins of groups and tasks, and asks them about errors."""

    def __init__(self, plugins: HookCaller | None, task_of: Callable[[Record], CommTask]) -> None:
        hooks = ("rankwatch_task_issued", "rankwatch_task_finished")
        self.observe_tasks = plugins is not None and any(map(plugins.implements, hooks))
        self._plugins = plugins
        self._task_of = task_of
        self.reset()

    def reset(self) -> None:
        """Forget the open tasks."""
        self._open: dict[Record, bool] = {}

    def is_comm_error(self, error: BaseException) -> bool:
        """Whether it reports a lost peer or a timeout. NCCL reports a fault of the rank's own GPU in the same way."""
        if device_error(message_of(error)):
            return False
        return isinstance(error, CommError) or any(self._call("rankwatch_is_comm_error", error=error))

    def group_created(self, group: GroupInfo) -> None:
        """Tell of a new group that this rank is a member of."""
        self._call("rankwatch_group_created", group=group)

    def group_destroyed(self, group: GroupInfo) -> None:
        """Tell of the end of such a group."""
        self._call("rankwatch_group_destroyed", group=group)

    def task_issued(self, record: Record) -> None:
        """Tell of a new task."""
        self._open[record] = True
        self._call("rankwatch_task_issued", task=self._task_of(record))

    def task_finished(self, record: Record) -> None:
        """Tell of a task's end, once, whichever threads see it."""
        if self._open.pop(record, False):
            self._call("rankwatch_task_finished", task=self._task_of(record))

    def poll(self) -> None:
        """Tell of the tasks that the writer has ended by itself."""
        for record in [record for record in self._open.copy() if not record.is_open]:
            self.task_finished(record)

    def _call(self, hook: str, **arguments: object) -> list[Any]:
        return self._plugins.call(hook, **arguments) if self._plugins else []
