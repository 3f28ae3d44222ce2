"""Attaching the recorder to a process that may become a rank."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

import _rankwatch_startup as startup
from rankwatch import frameworks, launch
from rankwatch.adapter import Adapter, register
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.journal import files, spool
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record import missing_adapters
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
    """The plugins that run in ranks, loaded once."""
    return Plugins(IN_RANKS, _warn).load()


def _warn(message: str) -> None:
    spool.warn_once(os.environ.get(spool.VARIABLE, os.devnull), message)


def _adapters(found: Plugins) -> list[Adapter]:
    adapters: list[Adapter] = found.call("rankwatch_adapter", expect=Adapter)
    for adapter in adapters:
        register(adapter)
    return adapters


def write_triggers(folder: str, found: Plugins) -> None:
    """Tell the job's Pythons when to attach and which adapters they should have, so that they need load no plugin."""
    adapters = _adapters(found)
    packages = {*frameworks.PACKAGES, *(adapter.framework_package for adapter in adapters)}
    text = f"{' '.join(packages)}\n{' '.join(launch.RANK_VARIABLES)}"
    files.write(os.path.join(folder, startup.TRIGGERS), text.encode(), files.NEW)
    expected = {adapter.framework_package: adapter.framework for adapter in adapters if adapter.distribution}
    expected |= {package: package for package in frameworks.PACKAGES}
    text = "".join(f"{package} {framework}\n" for package, framework in expected.items())
    files.write(os.path.join(folder, missing_adapters.EXPECTED), text.encode(), files.NEW)


def attach_from_environment(*, announce: bool = False) -> None:
    """Attach to the watcher that the environment names, if there is one. `announce` makes the process known at once."""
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
    adapters = _adapters(plugins())
    for adapter in adapters:
        after_import(adapter.module, functools.partial(_instrument, adapter, plugins(), recorder))
    missing_adapters.watch(folder, {adapter.framework for adapter in adapters})
    for action in when_attached:
        action()


def _instrument(adapter: Adapter, plugins: Plugins, recorder: Recorder) -> None:
    def undo() -> None:
        plugins.call("rankwatch_uninstrument", framework=adapter.framework)

    if recorder.shield(recorder.journal.announce)() and recorder.shield(adapter.check_version)(recorder.warn):
        plugins.call("rankwatch_instrument", framework=adapter.framework, recorder=recorder, on_error=undo)


def _forked(recorder: Recorder, exits: Exits) -> None:
    exits.forget()
    reset_after_fork(recorder)
