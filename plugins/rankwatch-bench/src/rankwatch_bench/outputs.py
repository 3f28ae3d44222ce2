"""Writing results to the files that the user has named."""

from __future__ import annotations

import os
from pathlib import Path

import click
import msgspec

from rankwatch_bench.errors import BadInput


def check(flag: str, path: Path | None) -> None:
    """Before the work, which would otherwise be lost."""
    if path is None or _is_stream(path):
        return
    if path.is_dir():
        raise BadInput(f"{flag} {path}: that is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise BadInput(f"{flag} {path}: the folder {path.parent} does not exist, or cannot be written to")


def write(path: Path, text: str) -> None:
    """A file is replaced whole, or not at all."""
    try:
        with click.open_file(
            path, "w", encoding="utf-8", errors="backslashreplace", atomic=not _is_stream(path)
        ) as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}") from error


def write_json(path: Path, value: object) -> None:
    write(path, msgspec.json.format(msgspec.json.encode(value)).decode() + "\n")


def _is_stream(path: Path) -> bool:
    return str(path) == "-" or (path.exists() and not path.is_file() and not path.is_dir())
