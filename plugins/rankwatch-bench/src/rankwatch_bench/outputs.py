"""Writing results to the files that the user has named."""

from __future__ import annotations

import os
import shutil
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


def write(path: Path, content: bytes, noun: str = "results") -> None:
    """A file is replaced whole, or not at all. click's own way renames its draft even after an error."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".rankwatch-draft-{os.getpid()}"
    try:
        if _is_stream(path):  # such as /dev/stdout, which a rename would destroy
            with click.open_file(path, "wb") as stream:
                stream.write(content)
                stream.flush()
            return
        try:
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"the {noun} {path} cannot be written: {error.strerror}") from error


def write_json(path: Path, value: object) -> None:
    write(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _is_stream(path: Path) -> bool:
    return str(path) == "-" or (path.exists() and not path.is_file() and not path.is_dir())
