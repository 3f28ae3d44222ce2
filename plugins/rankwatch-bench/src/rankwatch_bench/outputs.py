"""Writing results to the files that the user has named."""

from __future__ import annotations

import os
from pathlib import Path

import click
import msgspec

from rankwatch.atomic import replace_file
from rankwatch_bench.errors import BadInput


def check(flag: str, path: Path | None) -> None:
    """Refuse a file that cannot be written, before the work that would otherwise be lost."""
    if path is None or _is_stream(path):
        return
    if path.is_dir():
        raise BadInput(f"{flag} {path}: that is a folder")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise BadInput(f"{flag} {path}: the folder {path.parent} does not exist, or cannot be written to")


def write(path: Path, content: bytes, noun: str = "results") -> None:
    """Write to a stream, or replace a file whole or not at all."""
    try:
        if _is_stream(path):  # such as /dev/stdout, which a rename would destroy
            with click.open_file(path, "wb") as stream:
                stream.write(content)
                stream.flush()
        else:
            replace_file(Path(os.path.realpath(path)), [content], keep_mode=True)
    except OSError as error:
        raise BadInput(f"the {noun} {path} cannot be written: {error.strerror}") from error


def write_json(path: Path, value: object) -> None:
    """Write a value as indented JSON."""
    write(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _is_stream(path: Path) -> bool:
    return str(path) == "-" or (path.exists() and not path.is_file() and not path.is_dir())
