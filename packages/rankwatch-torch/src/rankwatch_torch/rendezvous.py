"""Which job a world belongs to, in a form that all of its ranks agree on."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

_prefixes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def note_prefix(made: Any, /, *args: Any, **kwargs: Any) -> None:
    """Note a new PrefixStore's prefix, which torch gives no way to read."""
    given = dict(zip(("prefix", "store"), args, strict=False), **kwargs)
    if given.keys() == {"prefix", "store"} and hasattr(given["store"], "set"):
        _prefixes[made] = f"{_prefixes.get(given['store'], '')}{given['prefix']}/"


def of_arguments(arguments: Mapping[str, Any]) -> tuple[object, int, int]:
    """The rendezvous, rank and size that `init_process_group` will use. The last two are -1 where not known yet."""
    url = urlsplit(str(arguments.get("init_method") or "env://"))
    query = dict(parse_qsl(url.query))

    def number(name: str) -> int:
        given = (arguments.get(name), query.get(name), os.environ.get(name.upper()) if url.scheme == "env" else None)
        return next((int(str(value)) for value in given if str(value).isdecimal()), -1)

    if hasattr(arguments.get("store"), "set"):
        # Worlds may share a store. The prefix that torch gives a store of its own making tells none apart.
        prefix = _prefixes.get(arguments["store"], "").removesuffix("default_pg/")
        where = (of_store(arguments["store"]), prefix) if prefix else of_store(arguments["store"])
    elif url.scheme == "env":
        where = _at(os.environ.get("MASTER_PORT", ""))
    else:
        where = _at(os.path.realpath(url.path) if url.scheme == "file" else url.netloc.rpartition(":")[2])
    return where, number("rank"), number("world_size")


def of_store(store: Any) -> object:
    """The rendezvous of the ranks that share a store."""
    base = base_of(store)
    return _at(str(getattr(base, "port", getattr(base, "path", os.getppid()))))


def base_of(store: Any) -> Any:
    """A store without its prefixes."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _at(port_or_path: str) -> object:
    """No host: ranks may spell the same one differently."""
    return port_or_path, os.environ.get("TORCHELASTIC_RUN_ID")
