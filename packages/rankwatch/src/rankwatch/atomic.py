"""Replacing a file in one step."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path


def replace_file(path: Path, parts: Iterable[bytes], *, mode: int = 0o666, keep_mode: bool = False) -> None:
    """Write a hidden file beside `path` and rename it, so that a reader sees all of the old content or all of the new.

    replace_file(Path("results.json"), [b"{}"])

    The umask applies to `mode`. With `keep_mode`, a file that exists keeps its own. An error leaves nothing behind.
    """
    draft = path.with_name(f".rankwatch-{os.urandom(8).hex()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(parts)
        if keep_mode and path.exists():
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
