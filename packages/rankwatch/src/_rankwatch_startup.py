"""What each Python of a watched job runs as it starts.

Most never become ranks, so this imports built-in modules only. It attaches the recorder when the process imports a
framework, or at once if a launcher has given it a rank.
"""

import atexit
import os
import posix
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

VARIABLE = "RANKWATCH_SPOOL"
TRIGGERS = "triggers"
"""A file in the spool. One line names the frameworks' packages, and the next the variables that hold a rank."""
FATE = ".fate"
"""Named after a pid. Its parent appends the signals that it sends and the status that it collects."""

_ENDING = (1, 2, 3, 9, 15)  # SIGHUP, SIGINT, SIGQUIT, SIGKILL and SIGTERM

at_exit: "list[Callable[[], None]]" = []
"""They run after the job's own exit handlers, which may still make calls."""
_folders: "list[str]" = []


def start() -> None:
    """Attach now, or arrange to attach when a framework is imported. Outside a watched job it does nothing."""
    folder = os.environ.get(VARIABLE, "")
    try:
        packages, variables = (line.split() for line in _read(f"{folder}/{TRIGGERS}").decode().split("\n"))
    except (OSError, ValueError):
        return  # the run is over, or the variable has travelled to another host
    if prepare(folder):
        if _is_given_a_rank(folder, variables) or not sys.modules.keys().isdisjoint(packages):
            _attach()
        else:
            sys.meta_path.insert(0, _Trigger(packages))


def prepare(folder: str) -> bool:
    """Set up what cannot wait until the recorder is attached. Return whether this was the first time."""
    is_first = not _folders
    _folders[:] = [folder]
    if is_first:
        atexit.register(_run_at_exit)
        _note_children(_folders)
    return is_first


def _run_at_exit() -> None:
    for action in at_exit:
        action()


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _is_given_a_rank(folder: str, variables: "list[str]") -> bool:
    """By a launcher. A rank's own children merely inherit its variables."""
    own = {os.fsencode(f"{name}={os.environ[name]}") for name in variables if name in os.environ}
    try:
        has_known_parent = bool(own) and os.path.exists(f"{folder}/{os.getppid()}{FATE}")
        return bool(own) and not (has_known_parent and own <= set(_read(f"/proc/{os.getppid()}/environ").split(b"\0")))
    except OSError:
        return True


class _Trigger:
    """A finder and a loader that attaches just before a framework's package is run."""

    def __init__(self, packages: "list[str]") -> None:
        self._packages = packages
        self._is_asking = False

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        spec = self._find(name) if name in self._packages and not self._is_asking else None
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def fire(self, name: str) -> "ModuleSpec | None":
        """Attach, and find the package again, as an adapter may now wait for it."""
        packages, self._packages = self._packages, []
        if packages:
            _attach()
        return self._find(name)

    def _find(self, name: str) -> "ModuleSpec | None":
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        self._is_asking = True  # another finder may ask all the others too
        try:
            return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        finally:
            self._is_asking = False


class _Loader:
    def __init__(self, loader: "Any", trigger: _Trigger) -> None:
        self._loader = loader
        self._trigger = trigger

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "Any") -> "Any":
        """Here, and not in the finder: a mere probe must cost nothing, and finders run under the import lock."""
        found = self._trigger.fire(spec.name)
        self._loader = found.loader if found else self._loader
        if spec.loader is self:  # or else a LazyLoader holds this one
            spec.loader = self._loader
        return self._loader.create_module(spec)


def _attach() -> None:
    with _StandardModules():
        try:
            from rankwatch.record.attach import attach_from_environment
        except ImportError as error:
            posix.write(2, f"rankwatch: warning: cannot attach ({error!a}); the job runs unwatched\n".encode())
        else:
            attach_from_environment()


class _StandardModules:
    """A context in which the job's own `tokenize.py` hides no standard module. Afterwards the job gets its own."""

    def __init__(self) -> None:
        library = os.path.dirname(os.__file__)
        start = sys.path.index(library) if library in sys.path else 0
        self._path = sys.path[start:]
        first = sys.argv[0] if sys.argv else ""  # Python puts its folder on the path only after this has run
        folders = {*sys.path[:start], os.path.dirname(os.path.realpath(first)) if os.path.isfile(first) else ""}
        self._names = {name for folder in folders for name in self._standard_names_in(folder or ".")}
        self._library = library + os.sep

    @staticmethod
    def _standard_names_in(folder: str) -> "list[str]":
        entries = posix.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
        return [
            name
            for entry in entries
            if (name := entry.removesuffix(".py")) in sys.stdlib_module_names and name not in sys.builtin_module_names
            if name != entry or os.path.exists(f"{folder}/{entry}/__init__.py")
        ]

    def _loaded(self) -> "list[str]":
        return [name for name in sys.modules.copy() if name.partition(".")[0] in self._names]

    def __enter__(self) -> None:
        files = {name: getattr(sys.modules[name], "__file__", None) or self._library for name in self._loaded()}
        self._own = {name: sys.modules.pop(name) for name, file in files.items() if not file.startswith(self._library)}
        self._before = {*self._loaded()}
        if self._names:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        finder = sys.modules["_frozen_importlib_external"].PathFinder
        return finder.find_spec(name, self._path) if name in self._names else None

    def __exit__(self, *_: object) -> None:
        if self._names:
            sys.meta_path.remove(self)
        for name in {*self._loaded()} - self._before:
            del sys.modules[name]
        sys.modules.update(self._own)


class LikeABuiltin(staticmethod):  # type: ignore[type-arg]
    """A function that does not become a method when it is kept in a class, and is pickled by its name."""

    def __reduce__(self) -> str:
        return self.__func__.__name__


def _note_children(folders: "list[str]") -> None:
    """Note which ranks a launcher tells to end, and how each does. Only a parent can know either."""
    # Bound now: subprocess polls its children from __del__, when module globals may be gone.
    system, clock, ending, fate = posix, time.monotonic, _ENDING, FATE

    def note(pid: int, event: str, value: int) -> None:
        try:
            file = system.open(f"{folders[0]}/{pid}{fate}", system.O_WRONLY | system.O_APPEND)
            try:
                system.write(file, f"{event} {value} {clock()}\n".encode())
            finally:
                system.close(file)
        except (OSError, TypeError, AttributeError) as error:  # no file: the child is no rank
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # it is a signal handler's

    def sender(original: "Callable[[int, int], None]") -> "Any":
        def send(pid: int, number: int, /) -> None:
            if number in ending:
                note(pid, "own" if pid == system.getpid() else "signal", int(number))
            original(pid, number)

        return send

    def collector(original: "Callable[[int, int], tuple[int, int]]") -> "Any":
        def waitpid(pid: int, options: int, /) -> "tuple[int, int]":
            child, status = original(pid, options)
            if child:
                note(child, "status", status)
            return child, status

        return waitpid

    for name, make in (("kill", sender), ("killpg", sender), ("waitpid", collector)):
        original = getattr(os, name)
        wrapper = make(original)
        wrapper.__name__ = wrapper.__qualname__ = name
        wrapper.__module__, wrapper.__doc__, wrapper.__annotations__ = "os", original.__doc__, {}
        wrapper.__wrapped__ = original
        setattr(os, name, LikeABuiltin(wrapper))
