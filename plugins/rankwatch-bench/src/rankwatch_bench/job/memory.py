"""How much of the host's memory is left."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

# A container's limit, and the line of memory.stat for what cannot be dropped: in cgroups 2, and in cgroups 1.
_CGROUPS = (("/sys/fs/cgroup/memory.max", "anon"), ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "total_rss"))


def available() -> int:
    free = int(psutil.virtual_memory().available)
    for limit, used in _CGROUPS:
        with contextlib.suppress(OSError, ValueError, KeyError):  # there is no such limit
            stat = dict(line.split() for line in Path(limit).with_name("memory.stat").read_text().splitlines())
            free = min(free, max(0, int(Path(limit).read_text()) - int(stat[used])))
    return free
