"""`rankwatch.init`: one backend's world, and the groups that are declared in it."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import zlib

from rankwatch.backend import Offer
from rankwatch.comm import catalog, checks
from rankwatch.comm.group import Group
from rankwatch.comm.link import Link
from rankwatch.comm.meeting import conflict
from rankwatch.comm.recording import RecordingTracer
from rankwatch.comm.tracing import Tracer
from rankwatch.errors import GroupClosed, InvalidArgument, LaunchError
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
        offer = catalog.choose(plugins, backend)
        world = _worlds.get(offer.name)
        if world and (world.link.ended or not world.backend.is_alive()):
            world.close(world.link, failed=True)
            world = None
        if world is None:
            world = _worlds[offer.name] = World(offer, plugins, seconds)
    return _with_options(world.group, timeout, abort_on_timeout)


class World:
    def __init__(self, offer: Offer, plugins: Plugins, timeout: float) -> None:
        self.offer = offer
        self.plugins = plugins
        self.backend = catalog.load(offer)
        self.place = self.backend.place()
        self.rank, self.size = self.place.rank, self.place.size
        if not 0 <= self.rank < self.size:
            raise LaunchError(f"this process was launched as rank {self.rank} of a world of {self.size}")
        self.supported: set[tuple[str, str, str, str, bool]] = set()
        self.link = Link(self, _NAME, tuple(range(self.size)), timeout, False)
        self.group = Group(self.link)
        self._groups: dict[str, Group] = {}
        self._lock = threading.RLock()
        self.tracer = RecordingTracer(self, attach.recorder) if attach.recorder else Tracer(self)
        with self.tracer.starting():
            self.backend.start(timeout)
        # Last, so that it runs before the teardown of a framework that has just been imported.
        atexit.unregister(_close_at_exit)
        atexit.register(_close_at_exit)

    @property
    def links(self) -> list[Link]:
        """Of the groups that this rank is in; the world's comes last."""
        return [*(group._link for group in list(self._groups.values())), self.link]

    def declare(
        self, parent: Link, members: tuple[int, ...], name: str | None, timeout: float | None, abort: bool | None
    ) -> Group:
        if self.link.closed:
            raise GroupClosed(f"{self.link} was closed. Call rankwatch.init again.")
        if parent.closed:
            raise GroupClosed(f"{parent} was closed. Declare it again, or use the world's subgroup.")
        if name is None:
            name = _name_of(members)
        elif not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= _LONGEST_NAME:
            raise InvalidArgument(f"a group's name is 1 to {_LONGEST_NAME} printable characters, not {name!r:.200}")
        elif name == _NAME:
            raise InvalidArgument(f"{_NAME!r} is the world's own name; give the group another")
        with self._lock:
            group = self._groups.get(name) if self.rank in members else None
            if group and group._link.ended:
                self.close(group._link, failed=True)
                group = None
            if group and group.members != members:
                raise conflict(name, f"rank {self.rank} declared", group.members, "now", members)
            if group is None:
                group = Group(Link(self, name, members, parent.timeout, parent.abort_on_timeout))
            _with_options(group, timeout, abort)
            if group.is_member:  # ranks may declare one name for each row of a mesh, and be in one
                self._groups[name] = group
        return group

    def spare(self) -> Link:
        """All ranks again, for the devices that the user's own group cannot serve."""
        link = self.link
        return self.declare(link, link.members, f"{_NAME}+", link.timeout, link.abort_on_timeout)._link

    def check_support(self, device: str, op: str, dtype: str, reduce_op: str, tagged: bool) -> None:
        kind = (device, op, dtype, reduce_op, tagged)
        if kind not in self.supported:
            catalog.check(self.plugins, self.offer, *kind)
            self.supported.add(kind)

    def check_alive(self) -> None:
        if not self.backend.is_alive():
            raise GroupClosed(f"{self.offer.name}'s world has been destroyed. Call rankwatch.init again.")

    def close(self, link: Link, *, failed: bool = False, exiting: bool = False) -> None:
        """Close every group that it stands for, even if one of them raises."""
        if failed and exiting:  # another thread's `close` may be waiting for a peer
            for one in self.links:
                if one.closed:
                    one.abort()
        with link.closing if link.is_world else contextlib.nullcontext(), contextlib.ExitStack() as steps:
            if link.is_world and link.closed:
                return
            if link.is_world:
                steps.callback(self.backend.stop, failed and exiting)
                if not exiting:
                    steps.callback(self.tracer.stopped)
            # NCCL wants communicators destroyed in one order on all ranks; and these steps run last to first.
            for one in sorted(self.links, key=lambda one: (not one.is_world, one.name)) if link.is_world else [link]:
                steps.callback(self._forget, one)
                steps.callback(one.close, failed=failed, exiting=exiting)

    def _forget(self, link: Link) -> None:
        with self._lock:
            if link.name in self._groups and self._groups[link.name]._link is link:
                del self._groups[link.name]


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
        if attach.recorder and not world.link.closed:
            world.tracer = RecordingTracer(world, attach.recorder)


def _close_at_exit() -> None:
    """A framework's own teardown would wait for a stuck call for as long as that lasts."""
    failed = ended_the_program(getattr(sys, "last_value", None)) and not hasattr(sys, "ps1")
    with contextlib.ExitStack() as steps:
        for world in _worlds.values():
            steps.callback(world.close, world.link, failed=failed, exiting=True)


def _disown() -> None:
    """A forked child must neither use its parent's groups nor destroy them."""
    global _lock
    _lock = threading.RLock()
    for world in _worlds.values():
        world._lock = threading.RLock()
        for link in world.links:
            link.disown()
    never_free([*_worlds.values()])
    _worlds.clear()


attach.when_attached.append(_start_recording)
os.register_at_fork(after_in_child=_disown)
