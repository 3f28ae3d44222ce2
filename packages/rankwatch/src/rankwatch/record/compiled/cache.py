"""Where a compiled module is kept, and how a rank loads it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import posix
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

from rankwatch.interrupts import ignoring, raised_by_signal_handler
from rankwatch.journal import files, spool

CHOICE = "RANKWATCH_RECORDER"
FOLDER = "RANKWATCH_CACHE"

_SEAL = hashlib.sha256().digest_size


class Unavailable(Exception):
    """Says why the Python recorder serves."""


class NotBuilt(Unavailable):
    """The module is missing or damaged, and a build would mend that."""


@dataclass(frozen=True)
class Recipe:
    """How to build one extension module. It is built once for each value of all this, and of the Python."""

    module: str
    sources: tuple[Path, ...]
    """The file to compile, and then its own headers."""
    flags: tuple[str, ...] = ()
    against: str = ""
    """The framework and its release, such as "torch 2.13.0"."""
    build_id: str = ""
    """Whatever tells two builds of that release apart."""
    paths: tuple[str, ...] = ()
    """Flags that only say where the framework is installed."""
    prepare: Callable[[], object] = lambda: None
    """Imports the libraries that the module links to."""
    check: Callable[[ModuleType], object] = lambda _module: None
    """Tries a new build, in a process of its own. One that raises or crashes is not kept."""

    @property
    def path(self) -> Path:
        """Where its build is kept. The name covers the platform, as nodes that differ may share a home."""
        platform = (sys.version, EXTENSION_SUFFIXES[0], os.confstr("CS_GNU_LIBC_VERSION"))
        key = hashlib.sha256(ascii((platform, self.flags, self.against, self.build_id)).encode())
        for source in self.sources:
            key.update(files.read(source))
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return Path(os.environ.get(FOLDER) or Path(home, "rankwatch"), f"{self.module}-{key.hexdigest()[:16]}.so")


def sealed(library: bytes) -> bytes:
    """The library, followed by its SHA-256."""
    return library + hashlib.sha256(library).digest()


def read(recipe: Recipe) -> bytes:
    """The built library, checked: one that is cut short would crash whoever loads it."""
    if "t" in sys.abiflags:
        raise Unavailable("this Python has no GIL, which is the compiled recorder's lock")
    try:
        stored = files.read(recipe.path)
    except FileNotFoundError:
        raise NotBuilt("it is not built yet") from None
    except OSError as error:
        if raised_by_signal_handler(error):
            raise
        raise Unavailable(f"cannot read it: {error}") from None
    if sealed(stored[:-_SEAL]) != stored:
        raise NotBuilt(f"{recipe.path} is damaged")
    return stored[:-_SEAL]


@functools.cache
def load(recipe: Recipe) -> ModuleType:
    """The built module, loaded once. It raises Unavailable if there is none."""
    return load_library(recipe, read(recipe))


def load_library(recipe: Recipe, library: bytes) -> ModuleType:
    """Load a library from memory. A mapped file that another node removes would end the rank with SIGBUS."""
    try:
        descriptor = os.memfd_create(recipe.module)  # never closed: the linker knows a library by this number
        files.write_all(descriptor, library)
        # A debugger opens the library by this name. "self" would be its own descriptor, on which it can block for ever.
        loader = ExtensionFileLoader(recipe.module, f"/proc/{posix.readlink('/proc/self')}/fd/{descriptor}")
        module = module_from_spec(ModuleSpec(recipe.module, loader, origin=loader.path))
        loader.exec_module(module)
    except (AttributeError, ImportError, OSError) as error:
        if raised_by_signal_handler(error):
            raise
        raise Unavailable(f"cannot load {recipe.path}: {error}") from error
    return module


def choice() -> str:
    """Which recorder the user has asked for."""
    return os.environ.get(CHOICE) or "auto"


class Modules:
    """Loads a rank's compiled modules. It asks the watcher for those that are missing, and loads them once built."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._awaited: dict[Path, tuple[Recipe, Callable[[ModuleType], None]]] = {}

    def load(self, recipe: Recipe, later: Callable[[ModuleType], None] | None = None) -> ModuleType | None:
        """The module, or else None, and then `poll` gives it to `later` if it gets built."""
        folder = self._folder
        if choice() == "python" or folder is None:
            return None
        if choice() not in ("auto", "compiled"):
            spool.warn_once(folder, f"{CHOICE} is {choice()!r}, and not auto, compiled or python; it counts as auto")
        try:
            return load(recipe)
        except Unavailable as reason:
            if choice() == "compiled":
                spool.warn_once(folder, f"the Python recorder serves in place of {recipe.module}: {reason}")
            if isinstance(reason, NotBuilt):
                word = os.fsencode(f"{recipe.module}\n{sys.executable}")
                with ignoring(OSError):
                    files.write(Path(folder, f"{zlib.crc32(word):08x}{spool.BUILD}"), word, files.NEW)
                if later:
                    self._awaited[Path(folder, recipe.path.stem + spool.BUILT)] = (recipe, later)
            return None

    def poll(self) -> None:
        """Load the modules that the local spool shows to be built. Many ranks must not poll a shared cache."""
        for marker in [marker for marker in self._awaited.copy() if files.exists(marker)]:
            recipe, later = self._awaited.pop(marker)
            with contextlib.suppress(Unavailable):
                later(load(recipe))
