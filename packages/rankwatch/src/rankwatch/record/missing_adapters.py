"""Leaving word for the watcher when a Python imports a framework that it has no adapter for.

A Python that lacks rankwatch runs this file by its path, so it imports nothing of rankwatch.
"""

import os
import posix
import sys

EXPECTED = "adapters"
"""A file in the spool. Each line has a framework's top-level package, and its adapter's name for it."""


class _ImportObserver:
    def __init__(self, folder: str, frameworks: "dict[str, str]") -> None:
        self._folder = folder
        self._frameworks = frameworks

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package, _, submodule = name.partition(".")
        framework = submodule and self._frameworks.pop(package, "")  # a submodule: the import is no mere probe
        if framework:
            word = os.fsencode(framework + "\n" + sys.executable)
            name = str(int.from_bytes(word, "big") % (2**61 - 1)) + ".lacks"
            try:
                file = posix.open(os.path.join(self._folder, name), os.O_WRONLY | os.O_CREAT, 0o600)
                posix.write(file, word)
                posix.close(file)
            except OSError:
                return


def watch(folder: str, adapted: "set[str]") -> None:
    """Leave word if this Python imports a framework that the watcher expects, and that is not among `adapted`."""
    try:
        file = posix.open(os.path.join(folder, EXPECTED), os.O_RDONLY)
        try:
            lines = os.fsdecode(posix.read(file, 1 << 16)).splitlines()
        finally:
            posix.close(file)
    except OSError:
        return
    pairs = (line.partition(" ") for line in lines)
    missing = {package: framework for package, _, framework in pairs if framework not in adapted}
    if missing:
        sys.meta_path.insert(0, _ImportObserver(folder, missing))
