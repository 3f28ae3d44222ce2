"""What each Python process of a watched job does as it starts."""

from __future__ import annotations

import functools
import os
import sys

from rankwatch.hookspecs import Adapter
from rankwatch.journal import spool
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record import children, lacking
from rankwatch.record.exits import Exits
from rankwatch.record.imports import after_import
from rankwatch.record.patches import Patches
from rankwatch.record.process import launched_as_rank
from rankwatch.record.recorder import Recorder


@functools.cache
def attach_from_environment() -> None:
    folder = os.environ.get(spool.VARIABLE, "")
    if not os.path.isdir(folder):
        return  # the run is over, or the variable has travelled to another host
    try:
        _attach(folder)
    except Exception as error:
        spool.warn_once(folder, f"cannot attach ({type(error).__name__}: {error}); the job runs unwatched")


def _attach(folder: str) -> None:
    patches = Patches()
    children.install(folder, patches)
    plugins = Plugins(IN_RANKS, functools.partial(spool.warn_once, folder)).load()
    recorder = Recorder(folder, plugins)
    exits = Exits(recorder)
    exits.install(patches)
    os.register_at_fork(after_in_child=functools.partial(_forked, recorder, exits))
    if launched_as_rank() or "--multiprocessing-fork" in sys.orig_argv:
        recorder.shield(recorder.announce)()
    adapters: list[Adapter] = plugins.call("rankwatch_adapter", expect=Adapter)
    for adapter in adapters:
        after_import(adapter.module, functools.partial(_instrument, adapter.framework, plugins, recorder))
    lacking.watch(folder, {adapter.framework for adapter in adapters})


def _instrument(framework: str, plugins: Plugins, recorder: Recorder) -> None:
    def undo() -> None:
        plugins.call("rankwatch_uninstrument", framework=framework)

    if recorder.shield(recorder.announce)():
        plugins.call("rankwatch_instrument", framework=framework, recorder=recorder, on_error=undo)


def _forked(recorder: Recorder, exits: Exits) -> None:
    exits.forget()
    if recorder.enabled:
        recorder.shield(recorder.forked)()
    else:
        recorder.files = None
