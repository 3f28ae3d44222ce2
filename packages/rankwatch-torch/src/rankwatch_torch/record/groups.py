"""Worlds and groups: creating and destroying them are tasks too."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rankwatch import Call
from rankwatch.record import After, GroupHandle, Patches, Record, Recorder, Streams, by_name
from rankwatch_torch import private, rendezvous
from rankwatch_torch.private import c10d
from rankwatch_torch.record import nccl

Arguments = Mapping[str, Any]

_LONGEST_COUNTER = 9  # a longer name is a hash, even if it holds no letter


@dataclass(eq=False)
class TrackedGroup:
    """One of torch's groups, as the recorder knows it."""

    handle: GroupHandle | None
    """None for a group that was made behind c10d's back: its calls are recorded and never compared."""
    backends: Mapping[str, str]
    is_connected: bool = False
    """A call has been made on its NCCL communicator."""
    is_eager: bool = False
    """The job has connected it by hand, which NCCL takes as it does `device_id`."""


_NO_GROUP = TrackedGroup(None, {})


class Groups:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._default: GroupHandle | None = None
        self._initializing = False
        self._known: weakref.WeakKeyDictionary[Any, TrackedGroup] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        observers = {
            "init_process_group": self._init,
            private.CREATE_GROUP: self._create,
            "split_group": self._split,
            "destroy_process_group": self._destroy,
            private.ABORT_GROUP: self._abort_and_destroy,
        }
        for name, observe in observers.items():
            around = self._recorder.around(by_name(getattr(c10d, name), observe))
            patches.wrap_everywhere(c10d, name, around, [sys.modules["torch.distributed"]])
        patches.wrap(c10d.PrefixStore, "__init__", self._recorder.around(rendezvous.note_prefix))
        patches.wrap(c10d.ProcessGroup, "abort", self._recorder.around(self._abort))
        for backend in private.backends_with(private.EAGER_CONNECT):
            patches.wrap(backend, private.EAGER_CONNECT, self._recorder.around(self._connect))

    def lookup(self, group: Any) -> TrackedGroup:
        if known := _NO_GROUP if group is None else self._known.get(group):
            return known
        self.adopt()
        known = self._known.get(group)
        if known is None:
            handle = self._recorder.groups.bound_to(group)
            if handle is None and self._recorder.groups.joined and (members := private.members_of(group)):
                handle = self._recorder.declare(group.group_name, members)
            known = self._remember(group, handle)
        return known

    def _remember(self, group: Any, handle: GroupHandle | None) -> TrackedGroup:
        return self._known.setdefault(group, TrackedGroup(handle, private.backends_of(group)))

    def _init(self, arguments: Arguments) -> After | None:
        if c10d.is_initialized() or str(arguments.get("backend")).lower() == "fake":
            return None
        where, rank, size = rendezvous.of_arguments(arguments)
        handle = self._join(where, rank, size) if 0 <= rank < size else None
        record = self._recorder.begin(handle, "", Call("init")) if handle else None
        self._initializing = True

        def after(_result: None, error: BaseException | None) -> None:
            self._initializing = False
            if record:
                self._recorder.settle(record, error)
            if error is not None:
                self._recorder.leave(failed=True)
            elif (c10d.get_rank(), c10d.get_world_size()) == (rank, size):
                self._remember(c10d.GroupMember.WORLD, handle)
            else:  # MPI and custom rendezvous hand out the ranks themselves
                self._recorder.leave(failed=True)
                self._remember(c10d.GroupMember.WORLD, self._join(where, c10d.get_rank(), c10d.get_world_size()))

        return after

    def _join(self, where: object, rank: int, size: int) -> GroupHandle:
        """The collectives API may have entered this world already."""
        if self._default and self._recorder.groups.is_open(self._default):
            self._recorder.leave()  # its end was not seen
        self._default = self._recorder.groups.enter(where, rank, size)
        return self._default

    def adopt(self) -> None:
        """Join a world whose making was not seen, as after a late `rankwatch.attach()`."""
        world = c10d.GroupMember.WORLD
        if world is None or world in self._known or self._initializing:
            return
        if "fake" in private.backends_of(world).values():
            self._remember(world, None)
            return
        where = rendezvous.of_store(private.default_store())
        self._remember(world, self._join(where, c10d.get_rank(), c10d.get_world_size()))
        for group in private.named_groups():
            if group not in self._known and (members := private.members_of(group)):
                name = group.group_name if _is_counter(group.group_name) else "earlier"  # a hash may differ by rank
                self._remember(group, self._recorder.declare(name, members))

    def _create(self, arguments: Arguments) -> After | None:
        self.adopt()
        if not self._recorder.groups.joined or not c10d.is_initialized():
            return None
        name = str(arguments["group_name"])
        handle = self._recorder.declare(
            name,
            map(int, arguments["global_ranks_in_group"] or range(c10d.get_world_size())),
            ordinal=int(name) if _is_counter(name) else None,
            description=str(arguments.get("group_desc") or ""),
        )
        member = handle.rank in handle.info.members
        records = []
        if not getattr(arguments.get("backend_options"), "lazy_init", False):
            records += self._begin_split(c10d.GroupMember.WORLD, arguments["backend"])
        if member or not records:
            records.append(self._recorder.begin(handle if member else None, "", Call("new_group")))

        def after(result: Any, error: BaseException | None) -> None:
            for record in records:
                self._recorder.settle(record, error)
            if member and error is None:
                self._remember(result[0], handle)

        return after

    def _begin_split(self, parent: Any, backend: object = None) -> list[Record]:
        """With `device_id`, NCCL makes a group by splitting its parent, and every rank of that must take part."""
        if parent.bound_device_id is None:
            return []
        try:
            backends = private.requested_backends(backend) if backend else None
        except ValueError:
            return []  # the call itself is about to say so
        handle = self.lookup(parent).handle if nccl.is_split(parent, backends) else None
        return [self._recorder.begin(handle, "nccl+split", Call("split"))] if handle else []

    def _split(self, arguments: Arguments) -> After | None:
        parent = arguments.get("parent_pg") or c10d.GroupMember.WORLD
        if not self._recorder.groups.joined or not isinstance(parent, c10d.ProcessGroup):
            return None
        (record,) = self._begin_split(parent) or [self._recorder.begin(None, "", Call("split_group"))]

        def after(group: Any, error: BaseException | None) -> None:
            self._recorder.settle(record, error)
            if isinstance(group, c10d.ProcessGroup) and (members := private.members_of(group)):
                # Not c10d's name for it, which hashes how many groups this rank is in and so differs between members.
                self._remember(group, self._recorder.declare("split", members, description=group.group_desc))

        return after

    def _connect(self, backend: Any, *args: Any, **kwargs: Any) -> After | None:
        device, recorder = next(iter((*args, *kwargs.values())), None), self._recorder
        for group, known in list(self._known.items()):
            if (
                known.handle
                and recorder.groups.is_open(known.handle)
                and nccl.is_lazy_backend_of(group, backend, device)
            ):
                is_first, known.is_connected, known.is_eager = not known.is_connected, True, True
                recorder.journal.changed()
                if is_first:
                    record = recorder.begin(known.handle, nccl.CONNECT, Call("connect"))
                    return lambda _result, error: recorder.settle(record, error)
        return None

    def _abort(self, group: Any) -> None:
        if (known := self._known.get(group)) and known.handle:
            Streams(self._recorder).abort(known.handle, failed=False)

    def _abort_and_destroy(self, arguments: Arguments) -> After | None:
        group = arguments.get("group")
        for one in list(self._known) if group in (None, c10d.GroupMember.WORLD) else [group]:
            if isinstance(one, c10d.ProcessGroup):
                self._abort(one)
        return self._destroy(arguments)

    def _destroy(self, arguments: Arguments) -> After | None:
        world, group = c10d.GroupMember.WORLD, arguments.get("group")
        group = world if group is None else group
        if (
            not self._recorder.groups.joined
            or self._recorder.journal.is_final
            or not isinstance(group, c10d.ProcessGroup)
        ):
            return None
        handle = self.lookup(group).handle
        if handle is None or not self._recorder.groups.is_open(handle):
            return None
        record = self._recorder.begin(handle, "", Call("destroy"), numbered=False)
        # Before the call, which may block for ever.
        if group is world:
            self._recorder.leave()
        else:
            self._recorder.groups.close(handle)
        return lambda _result, error: self._recorder.settle(record, error)


def _is_counter(name: str) -> bool:
    return name.isdecimal() and len(name) <= _LONGEST_COUNTER
