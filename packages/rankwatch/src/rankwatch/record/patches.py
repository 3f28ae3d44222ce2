"""Replacing attributes so that they can be put back."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType
from typing import Any, TypeVar

from _rankwatch_startup import LikeABuiltin
from rankwatch.interrupts import raised_by_signal_handler

T = TypeVar("T")


class Patches:
    """A set of replaced attributes, which can be put back. `prepare` gets each wrapper before it is put in place.

    patches.wrap(module, "barrier", lambda original: lambda *args: original(*args))
    """

    def __init__(self, prepare: Callable[[Any], object] | None = None) -> None:
        self._prepare = prepare
        self._originals: list[tuple[object, str, object]] = []
        self._replacements: dict[tuple[object, str], object] = {}

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> Any:
        """Replace an attribute that `owner` itself defines with `make(original)`, and return the replacement."""
        original = getattr(owner, name)
        stored = vars(owner)[name]  # not `original`: a pybind method loses its binding when read from the class
        wrapper = make(original)
        wrapper.__annotations__ = {}
        for attribute in ("__name__", "__doc__", "__annotations__"):
            with contextlib.suppress(AttributeError, NameError):
                setattr(wrapper, attribute, getattr(original, attribute))
        # Named after where it now lives, which is where pickle looks for it.
        in_class = isinstance(owner, type)
        wrapper.__module__ = owner.__module__ if in_class else owner.__name__
        wrapper.__qualname__ = f"{owner.__qualname__}.{name}" if in_class else name
        wrapper.__wrapped__ = original
        if self._prepare:
            self._prepare(wrapper)
        if isinstance(stored, BuiltinFunctionType):
            wrapper = LikeABuiltin(wrapper)
        self.replace(owner, name, wrapper)
        return wrapper

    def wrap_everywhere(self, owner: Any, name: str, make: Callable[[Any], Any], modules: Iterable[object]) -> None:
        """`wrap` a module's function, also in those of these modules that have imported it already."""
        original, wrapper = getattr(owner, name), self.wrap(owner, name, make)
        for module in modules:
            if getattr(module, "__dict__", {}).get(name) is original:
                self.replace(module, name, wrapper)

    def replace(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute that `owner` itself defines."""
        self._originals.append((owner, name, vars(owner)[name]))
        self._replacements[owner, name] = value
        setattr(owner, name, value)

    @property
    def are_outermost(self) -> bool:
        """Whether nothing has replaced a replacement since, so that `undo` would undo no one else's work."""
        return all(vars(owner).get(name) is value for (owner, name), value in self._replacements.items())

    def undo(self) -> None:
        """Put every original back."""
        self._replacements.clear()
        while self._originals:
            setattr(*self._originals.pop())


def by_name(function: Callable[..., object], observe: Callable[[Mapping[str, Any]], T]) -> Callable[..., T | None]:
    """An observer of `function` that gets the arguments of each call by their names."""
    signature = inspect.signature(function)

    def observer(*args: object, **kwargs: object) -> T | None:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            if raised_by_signal_handler(error):
                raise
            return None  # the call itself is about to say so
        return observe(arguments)

    return observer
