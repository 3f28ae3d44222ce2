"""The errors that every backend raises, made of a library's own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rankwatch.errors import CommError, InvalidArgument
from rankwatch.interrupts import raised_by_signal_handler


@contextlib.contextmanager
def as_comm_error(*kinds: type[Exception], message: str = "the call failed: {}") -> Iterator[None]:
    """Turn a library's errors into CommError, but not what a signal handler raises. `{}` stands for the error.

    with as_comm_error(OSError, message="cannot connect: {}"):
        ...
    """
    try:
        yield
    except kinds as error:
        if isinstance(error, CommError) or raised_by_signal_handler(error):
            raise
        raise CommError(message.format(error)) from error


def type_name(value: object) -> str:
    """A value's type with its module, such as `numpy.ndarray`."""
    return f"{type(value).__module__}.{type(value).__name__}"


def not_a_tensor(value: object, backend: str, expected: str) -> InvalidArgument:
    """The error of `Backend.describe` for a value of another type than the backend's tensors."""
    return InvalidArgument(f"the {backend} backend takes a {expected}, not {type_name(value)}")
