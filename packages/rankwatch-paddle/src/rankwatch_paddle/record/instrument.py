"""Putting the adapter's parts in place."""

from __future__ import annotations

import functools
import os
from contextlib import ExitStack

import paddle

import rankwatch
import rankwatch_paddle
from rankwatch.record import Patches, Recorder
from rankwatch_paddle import private
from rankwatch_paddle.record.flights import Flights
from rankwatch_paddle.record.groups import Groups
from rankwatch_paddle.record.methods import Methods
from rankwatch_paddle.record.reducer import Reducers

_MAJOR_VERSIONS = ("3", "0")
"""A build from source is 0.0.0."""


def install(recorder: Recorder, undo: ExitStack) -> None:
    """All but the groups wait for the first world, which a launcher never joins."""
    if paddle.__version__.partition(".")[0] not in _MAJOR_VERSIONS:
        raise RuntimeError(f"Paddle {paddle.__version__} is not supported, only 3.x")
    patches = Patches()
    undo.callback(patches.undo)

    @functools.cache
    def install_the_rest() -> None:
        private.hide_from_compiler(package.__path__[0] + os.sep for package in (rankwatch, rankwatch_paddle))
        flights = Flights(recorder)
        flights.install(patches)
        Methods(recorder, groups, flights).install(patches)
        Reducers(recorder, groups, flights).install(patches)

    def catch_crashes() -> None:
        """Again before each world: a rank that was forked has Paddle's handlers back."""
        assert recorder.files
        recorder.files.precede_handlers(paddle.__path__[0])

    groups = Groups(recorder)
    groups.install(patches)
    for step in (install_the_rest, catch_crashes):
        undo.callback(recorder.groups.before_join(step))
    catch_crashes()
    recorder.shield(groups.adopt)()
