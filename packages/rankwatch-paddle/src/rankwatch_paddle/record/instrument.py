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
        private.hide_from_compiler(
            os.path.dirname(str(ours.__file__)) + os.sep for ours in (rankwatch, rankwatch_paddle)
        )
        flights = Flights(recorder)
        flights.install(patches)
        Methods(recorder, groups, flights).install(patches)
        Reducers(recorder, groups, flights).install(patches)

    groups = Groups(recorder)
    groups.install(patches)
    recorder.before_join.append(install_the_rest)
    undo.callback(recorder.before_join.remove, install_the_rest)
    recorder.announce().precede_native_handlers()
    recorder.shield(groups.adopt)()
