"""`rankwatch.init`: one backend's world, and the groups that are declared in it."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import zlib

from rankwatch.backend import Offer
from rankwatch.comm import checks, registry
from rankwatch.comm.group import Group
from rankwatch.comm.lazy_group import LazyGroup
from rankwatch.comm.recording import WorldRecording
from rankwatch.comm.registry import LoadedBackend
from rankwatch.comm.rendezvous import conflict
from rankwatch.errors import GroupClosed, InvalidArgument
from rankwatch.plugins import Plugins
from rankwatch.record import attach
from rankwatch.record.exits import ended_the_program
from rankwatch.record.lifetime import never_free
from rankwatch.text import numbers, shorten

DEFAULT_TIMEOUT = 600.0
_NAME = "default"
_LONGEST_NAME = 100

_worlds: dict[str, World] = {}
_lock = threading.RLock()


def init(backend: str | None = None, *, timeout: float | None = None, abort_on_timeout: bool | None = None) -> Group:
    """The group of all ranks. It connects nothing, and joins a world that the framework has already.

    world = rankwatch.init(backend="torch", timeout=120)

    A second call returns the same group, and changes the options that it is given.
    """
    seconds = DEFAULT_TIMEOUT if timeout is None else checks.seconds(timeout)
    with _lock:
        attach.attach_from_environment()
        plugins = attach.plugins()
        offer = registry.choose(plugins, backend)
        world = _worlds.get(offer.name)
        if world and (world.default.ended or not world.loaded.backend.is_alive()):
            world.close(world.default, failed=True)
            world = None
        if world is None:
            world = _worlds[offer.name] = World(offer, plugins, seconds)
    return _with_options(world.group, timeout, abort_on_timeout)


class World:
    """One backend's world in this process: the group of all ranks, and the other groups by name."""

    def __init__(self, offer: Offer, plugins: Plugins, timeout: float) -> None:
        self.loaded = LoadedBackend(offer, plugins)
        self.default = LazyGroup(self, _NAME, tuple(range(self.loaded.place.size)), timeout, False)
        self.group = Group(self.default, self)
        self._groups: dict[str, Group] = {}
        self._lock = threading.RLock()
        self.start_recording()
        with self.recording.starting():
            self.loaded.backend.start(timeout)
        # Last, so that it runs before the teardown of a framework that has just been imported.
        atexit.unregister(_close_at_exit)
        atexit.register(_close_at_exit)

    @property
    def lazy_groups(self) -> list[LazyGroup]:
        """The groups that this rank is in. That of all ranks comes last."""
        return [*(group._lazy for group in list(self._groups.values())), self.default]

    def start_recording(self) -> None:
        """Record from now on with the process's recorder, or, where no watcher runs, with one of its own."""
        recording = WorldRecording(self.loaded, self.default.info, attach.recorder)
        for group in self.lazy_groups:
            if connection := group.connection:
                recording.connected(group.info, connection)
        self.recording: WorldRecording = recording

    def declare(
        self, parent: LazyGroup, members: tuple[int, ...], name: str | None, timeout: float | None, abort: bool | None
    ) -> Group:
        """The group of that name and those members, made now unless it is open already."""
        if self.default.closed:
            raise GroupClosed(f"{self.default} was closed. Call rankwatch.init again.")
        if parent.closed:
            raise GroupClosed(f"{parent} was closed. Declare it again, or use the world's subgroup.")
        if name is None:
            name = _name_of(members)
        elif not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= _LONGEST_NAME:
            raise InvalidArgument(f"a group's name is 1 to {_LONGEST_NAME} printable characters, not {name!r:.200}")
        elif name == _NAME:
            raise InvalidArgument(f"{_NAME!r} is the world's own name; give the group another")
        rank = self.loaded.place.rank
        with self._lock:
            group = self._groups.get(name) if rank in members else None
            if group and group._lazy.ended:
                self.close(group._lazy, failed=True)
                group = None
            if group and group.members != members:
                raise conflict(name, f"rank {rank} declared", group.members, "now", members)
            if group is None:
                group = Group(LazyGroup(self, name, members, parent.timeout, parent.abort_on_timeout), self)
            _with_options(group, timeout, abort)
            if group.is_member:  # ranks may declare one name for each row of a mesh, and be in one
                self._groups[name] = group
        return group

    def spare(self) -> LazyGroup:
        """All ranks again, for the devices that the job's own default group cannot serve."""
        default = self.default
        return self.declare(default, default.members, f"{_NAME}+", default.timeout, default.abort_on_timeout)._lazy

    def close(self, group: LazyGroup, *, failed: bool = False, exiting: bool = False) -> None:
        """Close a group and free its name. That of all ranks closes every group, even if one of them raises."""
        if failed and exiting:  # another thread's `close` may be waiting for a peer
            for one in self.lazy_groups:
                if one.closed:
                    one.abort()
        with group.closing if group.is_world else contextlib.nullcontext(), contextlib.ExitStack() as steps:
            groups = [group]
            if group.is_world:
                if group.closed:
                    return
                steps.callback(self.loaded.backend.stop, failed and exiting)
                if not exiting:
                    steps.callback(self.recording.stopped)
                # NCCL wants communicators destroyed in one order on all ranks; and these steps run last to first.
                groups = sorted(self.lazy_groups, key=lambda one: (not one.is_world, one.name))
            for one in groups:
                steps.callback(self._forget, one)
                steps.callback(one.close, failed=failed, exiting=exiting)

    def _forget(self, group: LazyGroup) -> None:
        with self._lock:
            if group.name in self._groups and self._groups[group.name]._lazy is group:
                del self._groups[group.name]


def _with_options(group: Group, timeout: float | None, abort: bool | None) -> Group:
    if timeout is not None:
        group.timeout = timeout
    if abort is not None:
        group.abort_on_timeout = abort
    return group


def _name_of(members: tuple[int, ...]) -> str:
    text = numbers(members).replace(" ", "")
    whole = "..." not in text and len(text) <= 40
    return f"[{text}]" if whole else f"[{shorten(text, 24)}]{zlib.crc32(repr(members).encode()):08x}"


def _start_recording() -> None:
    for world in list(_worlds.values()):
        if attach.recorder and not world.default.closed:
            world.start_recording()


def _close_at_exit() -> None:
    """A framework's own teardown would wait for a stuck call for as long as that lasts."""
    failed = ended_the_program(getattr(sys, "last_value", None)) and not hasattr(sys, "ps1")
    with contextlib.ExitStack() as steps:
        for world in _worlds.values():
            steps.callback(world.close, world.default, failed=failed, exiting=True)


def _disown() -> None:
    """A forked child must neither use its parent's groups nor destroy them."""
    global _lock
    _lock = threading.RLock()
    for world in _worlds.values():
        world._lock = threading.RLock()
        for group in world.lazy_groups:
            group.disown()
    never_free([*_worlds.values()])
    _worlds.clear()


attach.when_attached.append(_start_recording)
os.register_at_fork(after_in_child=_disown)
