"""Leaving word for the watcher when a Python imports a framework that it has no adapter for.

A Python that lacks rankwatch runs this file by its path, so it imports nothing of rankwatch.
"""

import os
import posix
import sys

FRAMEWORKS = ("torch", "paddle")


class _Lookout:
    def __init__(self, folder: str, frameworks: "set[str]") -> None:
        self._folder = folder
        self._frameworks = frameworks

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        framework, _, submodule = name.partition(".")
        if submodule and framework in self._frameworks:  # a submodule: the import is no mere probe
            self._frameworks.discard(framework)
            word = os.fsencode(framework + "\n" + sys.executable)
            name = str(int.from_bytes(word, "big") % (2**61 - 1)) + ".lacks"
            try:
                file = posix.open(os.path.join(self._folder, name), os.O_WRONLY | os.O_CREAT, 0o600)
                posix.write(file, word)
                posix.close(file)
            except OSError:
                return


def watch(folder: str, adapted: "set[str]") -> None:
    lacking = set(FRAMEWORKS) - adapted
    if lacking:
        sys.meta_path.insert(0, _Lookout(folder, lacking))
