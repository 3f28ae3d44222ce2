"""The hooks. Any Python of a watched job may load this file, so torch is imported only once the job has done so."""

from __future__ import annotations

import contextlib

from rankwatch import Adapter, hookimpl
from rankwatch.backend import Backend, Offer
from rankwatch.record import Recipe, Recorder
from rankwatch_torch import ADAPTER, errors
from rankwatch_torch.backend.support import SUPPORT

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
        from rankwatch_torch.backend.backend import TorchBackend

        return TorchBackend()

    return Offer("torch", load, SUPPORT, requirement="torch")


@hookimpl
def rankwatch_instrument(framework: str, recorder: Recorder) -> None:
    """Start recording."""
    if framework == "torch":
        from rankwatch_torch.record import install

        install.install(recorder, _installed)


@hookimpl
def rankwatch_uninstrument(framework: str) -> None:
    """Take back all that `rankwatch_instrument` has done."""
    if framework == "torch":
        _installed.close()


@hookimpl
def rankwatch_recipe() -> Recipe | None:
    """Say how to build the compiled kernels."""
    from rankwatch_torch.record.compiled.recipe import recipe

    return recipe()


@hookimpl
def rankwatch_is_comm_error(error: BaseException) -> bool:
    """Say whether an exception reports a lost peer or a timeout."""
    return errors.is_comm_error(error)
