"""Keeping a run folder to its user, or to the group that its parent is set up for."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path


def mode_in(parent: Path) -> int:
    """Return the mode for a new folder in `parent`. The umask may take more away."""
    is_shared = bool(parent.stat().st_mode & stat.S_ISGID)
    with contextlib.suppress(OSError):
        is_shared = is_shared or "system.posix_acl_default" in os.listxattr(parent)
    return 0o770 if is_shared else 0o700


def make_folders(path: Path, run_folder: Path) -> None:
    """Make a folder in a run folder, and those on the way. One that exists keeps its mode."""
    run_folder.parent.mkdir(parents=True, exist_ok=True)
    for folder in reversed([path, *path.parents][: len(path.relative_to(run_folder).parts) + 1]):
        folder.mkdir(mode_in(folder.parent), exist_ok=True)
