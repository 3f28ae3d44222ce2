"""c10d's worlds and groups."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rankwatch import Call
from rankwatch.record import After, GroupHandle, Patches, Record, Recorder
from rankwatch.record.tracking import Arguments, GroupTracker, TrackedGroup
from rankwatch_torch import private, rendezvous
from rankwatch_torch.private import c10d
from rankwatch_torch.record import nccl

_LONGEST_COUNTER = 9  # a longer name is a hash, even if it holds no letter


@dataclass(eq=False)
class TorchGroup(TrackedGroup):
    """One of c10d's groups."""

    backends: Mapping[str, str]
    is_eager: bool = False
    """The job has connected it by hand, which NCCL takes as it does `device_id`."""


class Groups(GroupTracker[TorchGroup]):
    """Observes c10d's functions that create, connect, abort and destroy groups."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder, weakref.WeakKeyDictionary())

    def install(self, patches: Patches) -> None:
        observers = {
            "init_process_group": self._init,
            private.CREATE_GROUP: self._create,
            "split_group": self._split,
            "destroy_process_group": self._destroy,
            private.ABORT_GROUP: self._abort_and_destroy,
        }
        for name, observer in observers.items():
            self.observe(patches, c10d, name, observer, [sys.modules["torch.distributed"]])
        patches.wrap(c10d.PrefixStore, "__init__", self.recorder.around(rendezvous.note_prefix))
        patches.wrap(c10d.ProcessGroup, "abort", self.recorder.around(self.abort))
        for backend in private.backends_with(private.EAGER_CONNECT):
            patches.wrap(backend, private.EAGER_CONNECT, self.recorder.around(self._connect))

    def adopt(self) -> None:
        world = c10d.GroupMember.WORLD
        if world is None or world in self.tracked or self.is_initializing:
            return
        if "fake" in private.backends_of(world).values():
            self._track(world, None)
            return
        self._track_world(rendezvous.of_store(private.default_store()))
        for group in private.named_groups():
            if group not in self.tracked and (members := private.members_of(group)):
                name = group.group_name if _is_counter(group.group_name) else "earlier"  # a hash may differ by rank
                self._track(group, self.recorder.declare(name, members))

    def track_unknown(self, native: Any) -> TorchGroup:
        handle = self.recorder.groups.bound_to(native)
        if handle is None and self.recorder.groups.joined and (members := private.members_of(native)):
            handle = self.recorder.declare(native.group_name, members)
        return self._track(native, handle)

    def _track(self, group: Any, handle: GroupHandle | None) -> TorchGroup:
        return self.tracked.setdefault(group, TorchGroup(handle, private.backends_of(group)))

    def _track_world(self, where: object) -> None:
        self._track(c10d.GroupMember.WORLD, self.enter(where, c10d.get_rank(), c10d.get_world_size()))

    def _init(self, arguments: Arguments) -> After | None:
        if c10d.is_initialized() or str(arguments.get("backend")).lower() == "fake":
            return None
        where, rank, size = rendezvous.of_arguments(arguments)
        handle = self.enter(where, rank, size) if 0 <= rank < size else None

        def made(_result: None) -> None:
            if (c10d.get_rank(), c10d.get_world_size()) == (rank, size):
                self._track(c10d.GroupMember.WORLD, handle)
            else:  # MPI and custom rendezvous hand out the ranks themselves
                self.fail_init()
                self._track_world(where)

        return self.begin_init(handle, "", made)

    def _create(self, arguments: Arguments) -> After | None:
        self.adopt()
        if not self.recorder.groups.joined or not c10d.is_initialized():
            return None
        name = str(arguments["group_name"])
        handle = self.recorder.declare(
            name,
            map(int, arguments["global_ranks_in_group"] or range(c10d.get_world_size())),
            ordinal=int(name) if _is_counter(name) else None,
            description=str(arguments.get("group_desc") or ""),
        )
        is_member = handle.rank in handle.info.members
        is_lazy = getattr(arguments.get("backend_options"), "lazy_init", False)
        records = [] if is_lazy else self._begin_split(c10d.GroupMember.WORLD, arguments["backend"])
        if is_member or not records:
            records.append(self.recorder.begin(handle if is_member else None, "", Call("new_group")))
        return self.settling(records, lambda result: is_member and self._track(result[0], handle))

    def _begin_split(self, parent: Any, backend: object = None) -> list[Record]:
        """With `device_id`, NCCL makes a group by splitting its parent, and every rank of that must take part."""
        handle = self.lookup(parent).handle if nccl.is_split(parent, backend) else None
        return [self.recorder.begin(handle, "nccl+split", Call("split"))] if handle else []

    def _split(self, arguments: Arguments) -> After | None:
        parent = arguments.get("parent_pg") or c10d.GroupMember.WORLD
        if not self.recorder.groups.joined or not isinstance(parent, c10d.ProcessGroup):
            return None

        def made(group: Any) -> None:
            if isinstance(group, c10d.ProcessGroup) and (members := private.members_of(group)):
                # Not c10d's name for it, which hashes how many groups this rank is in and so differs between members.
                self._track(group, self.recorder.declare("split", members, description=group.group_desc))

        return self.settling(self._begin_split(parent) or [self.recorder.begin(None, "", Call("split_group"))], made)

    def _connect(self, backend: Any, *args: Any, **kwargs: Any) -> After | None:
        device = next(iter((*args, *kwargs.values())), None)
        for native, group in list(self.tracked.items()):
            if self.is_open(group.handle) and nccl.is_lazy_backend_of(native, backend, device):
                group.is_eager = True
                if after := self.begin_connect(group):
                    return after
        return None

    def _abort_and_destroy(self, arguments: Arguments) -> After | None:
        group = arguments.get("group")
        for one in list(self.tracked) if group in (None, c10d.GroupMember.WORLD) else [group]:
            if isinstance(one, c10d.ProcessGroup):
                self.abort(one)
        return self._destroy(arguments)

    def _destroy(self, arguments: Arguments) -> After | None:
        world, group = c10d.GroupMember.WORLD, arguments.get("group")
        group = world if group is None else group
        if not self.recorder.groups.joined or not isinstance(group, c10d.ProcessGroup):
            return None
        return self.begin_destroy(self.lookup(group), is_world=group is world)


def _is_counter(name: str) -> bool:
    return name.isdecimal() and len(name) <= _LONGEST_COUNTER
