"""Process groups. Paddle cannot free one, so the next group of the same members takes over one that was given back."""

from __future__ import annotations

import secrets
from collections import defaultdict, deque
from typing import Any, NamedTuple

from rankwatch_paddle import private
from rankwatch_paddle.comm import stores
from rankwatch_paddle.comm.lines import Line

_FIRST_ID = 1 << 30
"""Far above those that `new_group` gives."""
_PATIENCE = 60.0


class Pooled(NamedTuple):
    process_group: Any
    id: int
    transport: str
    members: tuple[int, ...]


_idle: defaultdict[tuple[str, tuple[int, ...]], deque[Pooled]] = defaultdict(deque)


def take(transport: str, line: Line, timeout: float | None) -> Pooled:
    """All members of the line call it."""
    idle = _idle[transport, line.members]
    try:
        spare = idle.pop()
    except IndexError:
        spare = None
    if len(set(line.exchange(spare.id if spare else 0, timeout))) == 1 and spare:
        return spare
    if spare:
        idle.appendleft(spare)
    return _make(transport, line)


def give_back(pooled: Pooled) -> None:
    """Every call on it has ended well."""
    _idle[pooled.transport, pooled.members].append(pooled)


def _make(transport: str, line: Line) -> Pooled:
    """With a store of its own: gloo's groups overwrite each other's keys in a shared one."""
    address = line.addresses[line.members[0]][0]
    store, port = stores.host(address) if line.position == 0 else (None, 0)
    port = line.exchange(port, _PATIENCE)[0]
    store = store or stores.join(address, port, _PATIENCE)
    id = line.exchange(_FIRST_ID + secrets.randbelow(_FIRST_ID), _PATIENCE)[0]
    process_group = private.make_process_group(transport, store, line.position, len(line.members), id)
    return Pooled(process_group, id, transport, line.members)
