"""What an adapter declares about itself, before its framework is imported."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from rankwatch import stack


@dataclass(frozen=True)
class Versions:
    """The releases of a framework that an adapter supports, from `oldest` to `newest`, both included.

    Versions((2, 8), (2, 16))
    Versions((3,), (3,), tries_newer=False)  # any 3.x, and nothing else
    """

    oldest: tuple[int, ...]
    newest: tuple[int, ...]
    tries_newer: bool = True
    """Whether a newer release is recorded all the same, after a warning."""

    @staticmethod
    def parse(version: object) -> tuple[int, ...]:
        """The major and minor number of a version: `(2, 9)` for "2.9.0a0+50eac811a6.nv25.09"."""
        return tuple(map(int, re.findall(r"\d+", str(version))[:2]))

    def __str__(self) -> str:
        return " to ".join(dict.fromkeys(map(_dotted, (self.oldest, self.newest))))


@dataclass(frozen=True)
class Adapter:
    """The declaration of a plugin that records a framework's calls.

    Adapter("filecomm", "filecomm", packages=("rankwatch_filecomm",), distribution="rankwatch-filecomm")
    """

    framework: str
    """The name that `rankwatch_instrument` is called with."""
    module: str
    """The framework's module whose import starts the recording."""
    packages: tuple[str, ...] = ()
    """The adapter's own top-level packages or modules. Their frames are left out of stacks, as rankwatch's are."""
    versions: Versions | None = None
    """Those that it supports, by the `__version__` of the framework's package. None stands for all."""
    distribution: str = ""
    """What pip calls the adapter. A Python that imports the framework without it is told how to install it."""

    def __post_init__(self) -> None:
        if isinstance(self.packages, str) or not all(map(str.isidentifier, self.packages)):
            raise ValueError(f"packages={self.packages!r} is not a tuple of top-level packages' names")

    @property
    def framework_package(self) -> str:
        """The top-level package of `module`."""
        return self.module.partition(".")[0]

    def check_version(self, warn: Callable[[str], None]) -> bool:
        """Say whether the imported framework is to be recorded, and warn if its release is not supported."""
        version = getattr(sys.modules.get(self.framework_package), "__version__", "")
        release, supported = Versions.parse(version), self.versions
        if supported is None or not any(release):  # a build from source may call itself 0.0.0
            return True
        is_old, is_new = release < supported.oldest, release[: len(supported.newest)] > supported.newest
        is_recorded = not is_old and (supported.tries_newer or not is_new)
        if is_old or is_new:
            known = f"rankwatch supports {self.framework} {supported}"
            outcome = f"it is watched as {_dotted(supported.newest)} would be"
            outcome = outcome if is_recorded else "the job runs unwatched"
            warn(f"{self.framework} {version} is too {'old' if is_old else 'new'} ({known}); {outcome}")
        return is_recorded


registered: dict[str, Adapter] = {}
"""The adapters that this process's plugins have declared, by their frameworks."""


def register(adapter: Adapter) -> None:
    """Make an adapter known to the code that reads stacks, and to that which words install hints."""
    registered[adapter.framework] = adapter
    for package in adapter.packages:
        stack.count_as_ours(package)


def _dotted(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))
