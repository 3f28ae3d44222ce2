"""How much memory this process's cgroups leave it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path("/sys/fs/cgroup")


class _FileNames(NamedTuple):
    limit: str
    usage: str
    anonymous: str
    """The line of memory.stat for what the kernel cannot drop."""


_BY_CONTROLLER = {
    "": _FileNames("memory.max", "memory.current", "anon"),  # cgroups 2
    "memory": _FileNames("memory.limit_in_bytes", "memory.usage_in_bytes", "total_rss"),  # cgroups 1
}


def available_memory(*, cache_is_free: bool = False, root: Path = ROOT) -> int:
    """Return the bytes left on the host, or in a cgroup above this process if that is less.

    With `cache_is_free`, a cgroup's page cache counts as left, since the kernel drops it on demand.
    """
    left = [int(psutil.virtual_memory().available)]
    for folder, names in _cgroups(root):
        with contextlib.suppress(OSError, ValueError, KeyError):  # it has no limit
            limit = int((folder / names.limit).read_text())
            used = _statistics(folder)[names.anonymous] if cache_is_free else (folder / names.usage).read_text()
            left.append(max(0, limit - int(used)))
    return min(left)


def _statistics(folder: Path) -> dict[str, str]:
    return dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())


def _cgroups(root: Path) -> Iterator[tuple[Path, _FileNames]]:
    """Each memory cgroup from this process's own up to the root, which in a container is the container's."""
    places = dict.fromkeys(_BY_CONTROLLER, Path())
    with contextlib.suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            places[controller] = Path(path.lstrip("/"))
    for controller, names in _BY_CONTROLLER.items():
        for place in (places[controller], *places[controller].parents):
            yield root / controller / place, names
