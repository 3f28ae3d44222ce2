"""The built-in exchange: files in the run folder. It needs no lock and no mapping, which network file systems lack."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from rankwatch.atomic import replace_file
from rankwatch.exchange import Exchange
from rankwatch.hookspecs import hookimpl
from rankwatch.watch.storage.permissions import make_folders

RANKWATCH_API = 1

NAME = "exchange"


class SharedFolder(Exchange):
    """An exchange in which each name is a file below one folder."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, name: str, data: bytes) -> None:
        """Replace a file."""
        path = self._path / name
        try:
            replace_file(path, [data])
        except FileNotFoundError:
            make_folders(path.parent, self._path.parent)
            replace_file(path, [data])

    def get(self, name: str, most: int) -> bytes | None:
        """Read the beginning of a file. What is no regular file reads as empty."""
        try:
            descriptor = os.open(os.path.join(self._path, name), os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None
        try:
            status = os.fstat(descriptor)
            return os.read(descriptor, min(most, status.st_size)) if stat.S_ISREG(status.st_mode) else b""
        finally:
            os.close(descriptor)

    def names(self, prefix: str) -> list[str]:
        """List a folder, without the files that are being written."""
        try:
            return [name for name in os.listdir(self._path / prefix) if not name.startswith(".")]
        except FileNotFoundError:
            return []

    def claim(self, name: str) -> bool:
        """Make a directory. The file server decides who was first."""
        make_folders((self._path / name).parent, self._path.parent)
        try:
            (self._path / name).mkdir()
        except FileExistsError:
            return False
        return True


@hookimpl(trylast=True)
def rankwatch_open_exchange(folder: Path) -> Exchange:
    """Open the exchange in the run folder, unless another plugin offers one."""
    return SharedFolder(folder / NAME)
