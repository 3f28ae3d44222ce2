"""Worlds and groups: creating and destroying them are tasks too."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from rankwatch import Call
from rankwatch.record import After, GroupHandle, Patches, Recorder
from rankwatch_torch import private
from rankwatch_torch.private import c10d

Arguments = Mapping[str, Any]

_LONGEST_COUNTER = 9  # a longer name is a hash, even if it holds no letter


@dataclass(frozen=True)
class Known:
    handle: GroupHandle | None
    """None for a group that was made behind c10d's back: its calls are recorded and never compared."""
    backends: Mapping[str, str]


class Groups:
    def __init__(self, recorder: Recorder, before_join: Callable[[], None]) -> None:
        self._recorder = recorder
        self._before_join = before_join
        self._known: weakref.WeakKeyDictionary[Any, Known] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        observers = {
            "init_process_group": self._init,
            private.CREATE_GROUP: self._create,
            "split_group": self._split,
            "destroy_process_group": self._destroy,
            private.ABORT_GROUP: self._destroy,
        }
        for name, observe in observers.items():
            signature = inspect.signature(getattr(c10d, name))
            patches.wrap(c10d, name, self._recorder.around(functools.partial(_by_name, signature, observe)))

    def lookup(self, group: Any) -> Known:
        known = self._known.get(group)
        if known is None:
            members = private.members_of(group) if self._recorder.joined else None
            known = self._remember(group, self._recorder.declare(group.group_name, members) if members else None)
        return known

    def _remember(self, group: Any, handle: GroupHandle | None) -> Known:
        return self._known.setdefault(group, Known(handle, private.backends_of(group)))

    def _init(self, arguments: Arguments) -> After | None:
        if c10d.is_initialized() or str(arguments.get("backend")).lower() == "fake":
            return None
        self._before_join()
        rendezvous, rank, size = _place(arguments)
        handle = self._join(rendezvous, rank, size) if 0 <= rank < size else None
        record = self._recorder.begin(handle, "", Call("init")) if handle else None

        def after(_result: None, error: BaseException | None) -> None:
            if record:
                self._recorder.settle(record, error)
            if error is not None:
                self._recorder.leave(failed=True)
            elif (c10d.get_rank(), c10d.get_world_size()) == (rank, size):
                self._remember(c10d.GroupMember.WORLD, handle)
            else:  # MPI and custom rendezvous hand out the ranks themselves
                self._recorder.leave(failed=True)
                self._remember(c10d.GroupMember.WORLD, self._join(rendezvous, c10d.get_rank(), c10d.get_world_size()))

        return after

    def _join(self, rendezvous: object, rank: int, size: int) -> GroupHandle:
        self._recorder.leave()
        self._recorder.join(rendezvous, rank, size)
        return self._recorder.declare("default", range(size))

    def _create(self, arguments: Arguments) -> After | None:
        if not self._recorder.joined or not c10d.is_initialized():
            return None
        name = str(arguments["group_name"])
        handle = self._recorder.declare(
            name,
            map(int, arguments["global_ranks_in_group"] or range(c10d.get_world_size())),
            ordinal=int(name) if name.isdecimal() and len(name) <= _LONGEST_COUNTER else None,
            description=str(arguments.get("group_desc") or ""),
        )
        member = handle.rank in handle.info.members
        # With eager NCCL a rank outside the group takes part in the split, and may block in it.
        record = self._recorder.begin(handle if member else None, "", Call("new_group"))

        def after(result: Any, error: BaseException | None) -> None:
            self._recorder.settle(record, error)
            if member and error is None:
                self._remember(result[0], handle)

        return after

    def _split(self, _arguments: Arguments) -> After | None:
        if not self._recorder.joined:
            return None
        record = self._recorder.begin(None, "", Call("split_group"))

        def after(group: Any, error: BaseException | None) -> None:
            self._recorder.settle(record, error)
            if isinstance(group, c10d.ProcessGroup) and (members := private.members_of(group)):
                # Not c10d's name for it, which hashes how many groups this rank is in and so differs between members.
                self._remember(group, self._recorder.declare("split", members, description=group.group_desc))

        return after

    def _destroy(self, arguments: Arguments) -> After | None:
        world, group = c10d.GroupMember.WORLD, arguments.get("group")
        group = world if group is None else group
        if not self._recorder.joined or not isinstance(group, c10d.ProcessGroup):
            return None
        handle = self.lookup(group).handle
        if handle is None or not self._recorder.is_open(handle):
            return None
        record = self._recorder.begin(handle, "", Call("destroy"), numbered=False)
        # Before the call, which may block for ever.
        if group is world:
            self._recorder.leave()
        else:
            self._recorder.close(handle)
        return lambda _result, error: self._recorder.settle(record, error)


def _by_name(
    signature: inspect.Signature, observe: Callable[[Arguments], After | None], /, *args: object, **kwargs: object
) -> After | None:
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return None  # the call itself is about to say so
    return observe(arguments)


def _place(arguments: Arguments) -> tuple[object, int, int]:
    """The rendezvous, rank and size that `init_process_group` will use. The last two are -1 where not known yet."""
    url = urlsplit(str(arguments.get("init_method") or "env://"))
    query = dict(parse_qsl(url.query))

    def number(name: str) -> int:
        given = (arguments.get(name), query.get(name), os.environ.get(name.upper()) if url.scheme == "env" else None)
        return next((int(str(value)) for value in given if str(value).isdecimal()), -1)

    # No host: ranks may spell the same one differently.
    store = arguments.get("store")
    while hasattr(store, "underlying_store"):
        store = store.underlying_store  # type: ignore[union-attr]
    if store is not None:
        where = str(getattr(store, "port", getattr(store, "path", os.getppid())))
    elif url.scheme == "env":
        where = os.environ.get("MASTER_PORT", "")
    else:
        where = os.path.realpath(url.path) if url.scheme == "file" else url.netloc.rpartition(":")[2]
    return (where, os.environ.get("TORCHELASTIC_RUN_ID")), number("rank"), number("world_size")
