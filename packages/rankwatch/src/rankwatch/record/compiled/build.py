"""Running the compiler. No rank imports this.

The watcher runs `python -m rankwatch.record.compiled.build MODULE...` with the job's Python, in the spool.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rankwatch.atomic import replace_file
from rankwatch.journal import spool
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record.compiled import cache
from rankwatch.record.compiled.cache import NotBuilt, Recipe, Unavailable
from rankwatch.record.compiled.core import CORE

_FLAGS = ("-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-s")
_LONGEST_STEP = 3600
_RETRY_AFTER = 24 * 3600


def recipes(plugins: Plugins) -> list[Recipe]:
    """The core's recipe, and those of the adapters."""
    return [CORE, *plugins.call("rankwatch_recipe", expect=Recipe)]


def obstacle(recipe: Recipe) -> str:
    """Why a rank would not load it, or nothing."""
    if cache.choice() == "python":
        return f"{cache.CHOICE} is python"
    try:
        cache.read(recipe)
    except NotBuilt as reason:
        try:
            _compiler()
        except Unavailable as lacking:
            return f"{reason}, and {lacking}"
        log = _log(recipe)
        return f"building it failed; see {log}" if log.exists() else f"{reason}; run `rankwatch build`"
    except Unavailable as reason:
        return str(reason)
    return ""


def build(recipe: Recipe, *, retry: bool = True) -> bool:
    """Build it, and return whether this process did. Without `retry`, one that has just failed is not repeated."""
    try:
        if _is_built(recipe):
            return False
        compiler = _compiler()
        recipe.path.parent.mkdir(parents=True, exist_ok=True)
        with _turn(recipe):
            if _is_built(recipe):
                return False
            if not retry and _has_just_failed(recipe):
                raise Unavailable(f"building it failed; see {_log(recipe)}")
            replace_file(recipe.path, [cache.sealed(_compile(recipe, compiler))])
            _log(recipe).unlink(missing_ok=True)
    except OSError as error:
        raise Unavailable(f"{error}; {cache.FOLDER} chooses the folder") from None
    return True


def _is_built(recipe: Recipe) -> bool:
    with contextlib.suppress(NotBuilt):
        return bool(cache.read(recipe))
    return False


def _log(recipe: Recipe) -> Path:
    return recipe.path.with_suffix(".log")


def _compiler() -> list[str]:
    command = os.environ.get("CXX", "").split() or ["c++"]
    if not shutil.which(command[0]):
        raise Unavailable(f"there is no {command[0]}; install g++, or set CXX")
    headers = sysconfig.get_path("include")
    if not Path(headers, "Python.h").exists():
        raise Unavailable(f"{headers} has no Python.h; install this Python's headers, such as python3-dev")
    return [*command, f"-I{headers}"]


@contextlib.contextmanager
def _turn(recipe: Recipe) -> Iterator[None]:
    """It only saves work. Where a file system has no locks, each builder publishes a whole file of its own."""
    with open(recipe.path.with_suffix(".lock"), "ab") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _compile(recipe: Recipe, compiler: list[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="rankwatch-build-") as scratch:
        library = Path(scratch, "module.so")
        command = [*compiler, *_FLAGS, str(recipe.sources[0]), "-o", str(library), *recipe.paths, *recipe.flags]
        _step(recipe, "the compiler", command)
        _step(recipe, "its trial", [sys.executable, "-m", __spec__.name, "--try", recipe.module, str(library)])
        return library.read_bytes()


def _step(recipe: Recipe, what: str, command: list[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, timeout=_LONGEST_STEP, check=False)
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{what} took more than {_LONGEST_STEP} s") from None
    if done.returncode:
        replace_file(_log(recipe), [os.fsencode(shlex.join(command)), b"\n", done.stdout, done.stderr])
        raise Unavailable(f"{what} ended with status {done.returncode}; see {_log(recipe)}")


def _has_just_failed(recipe: Recipe) -> bool:
    return _log(recipe).exists() and time.time() - _log(recipe).stat().st_mtime < _RETRY_AFTER


def _main(arguments: list[str]) -> None:
    known = {recipe.module: recipe for recipe in recipes(Plugins(IN_RANKS, print).load())}
    if arguments[0] == "--try":
        recipe = known[arguments[1]]
        recipe.prepare()
        recipe.check(cache.load_library(recipe, Path(arguments[2]).read_bytes()))
        return
    os.nice(19)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    for name, recipe in known.items():
        if name in arguments:
            with contextlib.suppress(Unavailable):
                build(recipe, retry=False)
                Path(recipe.path.stem + spool.BUILT).touch()


if __name__ == "__main__":
    _main(sys.argv[1:])
