"""Working a thing out once, where thousands of ranks would each ask for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from rankwatch.snapshot import Snapshot

_Argument = TypeVar("_Argument")
_Result = TypeVar("_Result")


def per_snapshot(function: Callable[[Snapshot], _Result]) -> Callable[[Snapshot], _Result]:
    """Cache a function's result for as long as its snapshot lasts. It is shared, so no caller may change it."""

    @functools.wraps(function)
    def remembered(snapshot: Snapshot) -> _Result:
        if function not in snapshot.derived:
            snapshot.derived[function] = function(snapshot)
        result: _Result = snapshot.derived[function]
        return result

    return remembered


def per_object(function: Callable[[_Argument], _Result]) -> Callable[[_Argument], _Result]:
    """A cache by identity, for values that many tasks share and that are costly to hash, such as stacks.

    line = per_object(innermost)  # inside a function: it keeps its arguments alive, so that their ids stay theirs
    """
    known: dict[int, tuple[_Result, _Argument]] = {}

    def remembered(argument: _Argument) -> _Result:
        if (entry := known.get(id(argument))) is None:
            entry = known[id(argument)] = function(argument), argument
        return entry[0]

    return remembered
