"""Worlds and groups: creating and destroying them are tasks too."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from rankwatch import Call
from rankwatch.record import After, GroupHandle, Patches, Recorder, by_name
from rankwatch_paddle import launch, private

Arguments = Mapping[str, Any]


@dataclass(eq=False)
class Known:
    handle: GroupHandle | None
    """None for a group that was made behind Paddle's back: its calls are recorded and never compared."""
    backend: str
    size: int
    has_messages: bool = False


class Groups:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._initializing = False
        self._default: GroupHandle | None = None
        self._known: dict[Any, Known] = {}  # by process group, which Paddle never frees
        self._by_id: dict[int, Known] = {}

    def install(self, patches: Patches) -> None:
        modules = [module for name, module in sys.modules.copy().items() if name.startswith("paddle.")]
        observers = {"init_parallel_env": self._init, "new_group": self._create, "destroy_process_group": self._destroy}
        for name, observe in observers.items():
            original = getattr(paddle.distributed, name)
            around = self._recorder.around(by_name(original, observe))
            patches.wrap_everywhere(sys.modules[original.__module__], name, around, modules)

    def lookup(self, process_group: Any) -> Known:
        if known := self._known.get(process_group):
            return known
        self.adopt()
        return self._known.get(process_group) or self._remember(process_group, None)

    def by_id(self, id: int) -> Known | None:
        if id not in self._by_id:
            self.adopt()
        return self._by_id.get(id)

    def open_handle(self, known: Known) -> GroupHandle | None:
        """Paddle lets a destroyed group work on."""
        if known.handle and not self._recorder.groups.is_open(known.handle):
            self._recorder.groups.stop_counting(known.handle)
            return None
        return known.handle

    def stop_counting_all(self) -> None:
        self.adopt()
        for handle in filter(None, [known.handle for known in self._known.values()]):
            self._recorder.groups.stop_counting(handle)

    def adopt(self) -> None:
        """Learn of groups whose making was not seen: the API's, and those before a late `rankwatch.attach()`."""
        for group, handle in list(self._recorder.groups.bindings()):
            if isinstance(group, paddle.distributed.collective.Group) and group.id not in self._by_id:
                self._add(group, handle)
        world, place = private.default_group(), launch.place()
        if world is None or place is None or self._initializing:
            return
        if self._default is None:
            self._default = self._recorder.groups.enter(place.rendezvous, place.rank, place.size)
            self._add(world, self._default)
        for group in private.named_groups():
            if (
                group.process_group is not None
                and group.process_group not in self._known
                and self._recorder.groups.joined
            ):
                self._add(group, self._recorder.declare(str(group.id), map(int, group.ranks)))

    def _add(self, group: Any, handle: GroupHandle) -> None:
        if (process_group := private.process_group_of(group)) is not None:
            self._by_id[group.id] = self._remember(process_group, handle)

    def _remember(self, process_group: Any, handle: GroupHandle | None) -> Known:
        known = self._known[process_group] = Known(handle, process_group.name().lower(), process_group.size())
        return known

    def _init(self, _arguments: Arguments) -> After | None:
        place = launch.place()
        if place is None or not place.rank < place.size > 1 or private.default_group() or not paddle.in_dynamic_mode():
            return None
        handle = self._recorder.groups.enter(place.rendezvous, place.rank, place.size)
        record = self._recorder.begin(handle, "paddle", Call("init"))
        self._initializing = True

        def after(group: Any, error: BaseException | None) -> None:
            self._initializing = False
            self._recorder.settle(record, error)
            if group is None:  # it has raised, or has set up a backend that has no process groups
                self._recorder.leave(failed=True)
            else:
                self._default = handle
                self._add(group, handle)

        return after

    def _create(self, arguments: Arguments) -> After | None:
        self.adopt()
        if not (self._default and self._recorder.groups.is_open(self._default) and paddle.in_dynamic_mode()):
            return None
        id, ordinal = private.next_group()
        ranks = arguments.get("ranks")
        members = self._default.info.members if ranks is None else sorted(map(int, ranks))
        handle = self._recorder.declare(str(id), members, ordinal=ordinal)
        if handle.rank not in members or len(members) < 2:
            return None
        record = self._recorder.begin(handle, "", Call("new_group"))

        def after(group: Any, error: BaseException | None) -> None:
            self._recorder.settle(record, error)
            if error is None:
                self._add(group, handle)

        return after

    def _destroy(self, arguments: Arguments) -> After | None:
        id = getattr(arguments.get("group"), "id", 0)
        known = self.by_id(id)
        if (
            known is None
            or known.handle is None
            or not self._recorder.groups.is_open(known.handle)
            or self._recorder.journal.is_final
        ):
            return None
        record = self._recorder.begin(known.handle, "", Call("destroy"), numbered=False)
        if id == 0:
            self._recorder.leave()
        else:
            self._recorder.groups.close(known.handle)
        return lambda _result, error: self._recorder.settle(record, error)
