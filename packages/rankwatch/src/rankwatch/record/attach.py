"""Attaching the recorder to a process that may become a rank."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

import _rankwatch_startup as startup
from rankwatch import launch
from rankwatch.hookspecs import Adapter
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.journal import files, spool
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record import lacking
from rankwatch.record.exits import Exits
from rankwatch.record.imports import after_import
from rankwatch.record.patches import Patches
from rankwatch.record.recorder import Recorder, reset_after_fork

recorder: Recorder | None = None
"""This process's, once it is watched."""
when_attached: list[Callable[[], None]] = []

_tried: set[str] = set()


@functools.cache
def plugins() -> Plugins:
    return Plugins(IN_RANKS, _warn).load()


def _warn(message: str) -> None:
    spool.warn_once(os.environ.get(spool.VARIABLE, os.devnull), message)


def write_triggers(folder: str, found: Plugins) -> None:
    """Tell the job's Pythons when to attach, so that they need not load a plugin to learn it."""
    adapters: list[Adapter] = found.call("rankwatch_adapter", expect=Adapter)
    packages = {*lacking.FRAMEWORKS, *(adapter.module.partition(".")[0] for adapter in adapters)}
    text = f"{' '.join(packages)}\n{' '.join(launch.RANK_VARIABLES)}"
    files.write(os.path.join(folder, startup.TRIGGERS), text.encode(), files.NEW)


def attach_from_environment(*, announce: bool = False) -> None:
    folder = os.environ.get(spool.VARIABLE, "")
    if recorder or folder in _tried or not files.exists(folder):
        return  # the run is over, or the variable has travelled to another host
    _tried.add(folder)
    try:
        _attach(folder, announce)
    except Exception as error:
        _warn(f"cannot attach ({type(error).__name__}: {error}); the job runs unwatched")
        if raised_by_signal_handler(error):
            raise


def _attach(folder: str, announce: bool) -> None:
    global recorder
    patches = Patches()
    startup.prepare(folder)
    recorder = Recorder(folder, plugins())
    exits = Exits(recorder)
    exits.install(patches)
    os.register_at_fork(after_in_child=functools.partial(_forked, recorder, exits))
    if announce or launch.launched_as() or "--multiprocessing-fork" in sys.orig_argv:
        recorder.shield(recorder.journal.announce)()
    adapters: list[Adapter] = plugins().call("rankwatch_adapter", expect=Adapter)
    for adapter in adapters:
        after_import(adapter.module, functools.partial(_instrument, adapter.framework, plugins(), recorder))
    lacking.watch(folder, {adapter.framework for adapter in adapters})
    for action in when_attached:
        action()


def _instrument(framework: str, plugins: Plugins, recorder: Recorder) -> None:
    def undo() -> None:
        plugins.call("rankwatch_uninstrument", framework=framework)

    if recorder.shield(recorder.journal.announce)():
        plugins.call("rankwatch_instrument", framework=framework, recorder=recorder, on_error=undo)


def _forked(recorder: Recorder, exits: Exits) -> None:
    exits.forget()
    reset_after_fork(recorder)
