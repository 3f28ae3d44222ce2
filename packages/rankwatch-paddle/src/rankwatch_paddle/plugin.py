"""The hooks. Any Python of a watched job may load this file, so Paddle is imported only once the job has done so."""

from __future__ import annotations

import contextlib

from rankwatch import Adapter, hookimpl
from rankwatch.backend import Backend, Offer
from rankwatch.record import Recorder
from rankwatch_paddle import ADAPTER, errors
from rankwatch_paddle.backend.support import SUPPORT

RANKWATCH_API = 1

_installed = contextlib.ExitStack()


@hookimpl
def rankwatch_adapter() -> Adapter:
    """Declare the adapter."""
    return ADAPTER


@hookimpl
def rankwatch_backend() -> Offer:
    """Offer the backend of the collectives API."""

    def load() -> Backend:
        from rankwatch_paddle.backend.backend import PaddleBackend

        return PaddleBackend()

    return Offer("paddle", load, SUPPORT, requirement="paddlepaddle")


@hookimpl
def rankwatch_instrument(framework: str, recorder: Recorder) -> None:
    """Start recording."""
    if framework == "paddle":
        from rankwatch_paddle.record import install

        install.install(recorder, _installed)


@hookimpl
def rankwatch_uninstrument(framework: str) -> None:
    """Take back all that `rankwatch_instrument` has done."""
    if framework == "paddle":
        _installed.close()


@hookimpl
def rankwatch_is_comm_error(error: BaseException) -> bool:
    """Say whether an exception reports a lost peer or a timeout."""
    return errors.is_comm_error(error)
