"""Paddle's world and groups."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import paddle

from rankwatch import Call
from rankwatch.record import After, GroupHandle, Patches, Recorder
from rankwatch.record.tracking import Arguments, GroupTracker, TrackedGroup
from rankwatch_paddle import launch, private


@dataclass(eq=False)
class PaddleGroup(TrackedGroup):
    """One of Paddle's process groups."""

    backend: str
    size: int
    has_messages: bool = False


class Groups(GroupTracker[PaddleGroup]):
    """Observes Paddle's functions that create and destroy groups. It keeps them by process group, and by id."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder, {})  # Paddle never frees a process group
        self._by_id: dict[int, PaddleGroup] = {}

    def install(self, patches: Patches) -> None:
        importers = [module for name, module in sys.modules.copy().items() if name.startswith("paddle.")]
        observers = {"init_parallel_env": self._init, "new_group": self._create, "destroy_process_group": self._destroy}
        for name, observer in observers.items():
            self.observe(patches, sys.modules[getattr(paddle.distributed, name).__module__], name, observer, importers)

    def by_id(self, id: int) -> PaddleGroup | None:
        """The group that a C++ op names by its `ring_id`."""
        if id not in self._by_id:
            self.adopt()
        return self._by_id.get(id)

    def adopt(self) -> None:
        for group, handle in self.recorder.groups.bindings():
            if isinstance(group, paddle.distributed.collective.Group) and group.id not in self._by_id:
                self._track(group, handle)
        world, place = private.default_group(), launch.place()
        if world is None or place is None or self.is_initializing:
            return
        if self.default is None:
            self._track(world, self.enter(place.rendezvous, place.rank, place.size))
        for group in private.named_groups() if self.recorder.groups.joined else ():
            if group.process_group is not None and group.process_group not in self.tracked:
                self._track(group, self.recorder.declare(str(group.id), map(int, group.ranks)))

    def track_unknown(self, native: Any, handle: GroupHandle | None = None) -> PaddleGroup:
        self.tracked[native] = PaddleGroup(handle, native.name().lower(), native.size())
        return self.tracked[native]

    def _track(self, group: Any, handle: GroupHandle) -> None:
        if (process_group := private.process_group_of(group)) is not None:
            self._by_id[group.id] = self.track_unknown(process_group, handle)

    def _init(self, _arguments: Arguments) -> After | None:
        place = launch.place()
        if place is None or not place.rank < place.size > 1 or private.default_group() or not paddle.in_dynamic_mode():
            return None
        handle = self.enter(place.rendezvous, place.rank, place.size)
        # It returns None for a backend that has no process groups.
        return self.begin_init(
            handle, "paddle", lambda group: self.fail_init() if group is None else self._track(group, handle)
        )

    def _create(self, arguments: Arguments) -> After | None:
        self.adopt()
        if self.is_initializing or not (self.default and self.is_open(self.default) and paddle.in_dynamic_mode()):
            return None
        (id, ordinal), ranks = private.next_group(), arguments.get("ranks")
        members = self.default.info.members if ranks is None else sorted(map(int, ranks))
        handle = self.recorder.declare(str(id), members, ordinal=ordinal)
        if handle.rank not in members or len(members) < 2:
            return None
        record = self.recorder.begin(handle, "", Call("new_group"))
        return self.settling([record], lambda group: self._track(group, handle))

    def _destroy(self, arguments: Arguments) -> After | None:
        id = getattr(arguments.get("group"), "id", 0)
        return self.begin_destroy(self.by_id(id), is_world=id == 0)
