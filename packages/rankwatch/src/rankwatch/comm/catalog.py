"""The installed backends: choosing one, and saying which would do what another cannot."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Sequence

from rankwatch import installing
from rankwatch.backend import REDUCE_OPS, Backend, Offer, Support
from rankwatch.errors import BackendNotFound, InvalidArgument, Unsupported
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.plugins import Plugins


def offers(plugins: Plugins) -> list[Offer]:
    return sorted(plugins.call("rankwatch_backend", expect=Offer), key=lambda offer: offer.name)


def choose(plugins: Plugins, name: str | None) -> Offer:
    found = offers(plugins)
    chosen = [offer for offer in found if name in (None, offer.name)]
    if chosen and (name is not None or len(chosen) == 1):
        return chosen[0]
    installed = f"Installed backends: {', '.join(offer.name for offer in found) or 'none'}."
    broken = [f"Plugin {info.name} is switched off; it {info.error}." for info in plugins.found.values() if info.error]
    if chosen:
        raise BackendNotFound(f"more than one backend is installed, so pass backend=NAME. {installed}")
    if name in installing.FOLDERS or name is None:
        what = f"the backend {name} is not installed" if name else "no backend is installed"
        hint = f"Install {name or 'torch'} with: {installing.install_command(name or 'torch', sys.executable)}"
    else:
        what, hint = f"no backend is called {name!r}", f"rankwatch comes with: {', '.join(installing.FOLDERS)}."
    raise BackendNotFound(" ".join([f"{what}.", installed, *broken, hint]))


def load(offer: Offer) -> Backend:
    try:
        return offer.load()
    except ImportError as error:
        if raised_by_signal_handler(error):
            raise
        command = shlex.join([sys.executable, "-m", "pip", "install", *shlex.split(offer.requirement)])
        hint = f". Install it with: {command}" if offer.requirement else ""
        raise BackendNotFound(f"the backend {offer.name} cannot import what it needs ({error}){hint}") from error


def title(offer: Offer, support: Support) -> str:
    """`torch/gloo`"""
    return offer.name if support.transport == offer.name else f"{offer.name}/{support.transport}"


def check(plugins: Plugins, offer: Offer, device: str, op: str, dtype: str, reduce_op: str, tagged: bool) -> None:
    """Raise unless the backend supports the call."""
    if reduce_op and reduce_op not in REDUCE_OPS:
        raise InvalidArgument(f"{reduce_op!r} is no reduce op. Choose from: {', '.join(REDUCE_OPS)}")
    support = next((support for support in offer.support if device in ("", support.device)), None)
    if support is None:
        able = _able(offers(plugins), lambda other: other.device == device)
        devices = ", ".join(support.device for support in offer.support)
        raise Unsupported(f"{offer.name} does not support tensors on {device}, only on {devices}. {able}")
    if lack := support.lack(op, dtype, reduce_op, tagged):
        able = _able(offers(plugins), lambda other: not other.lack(op, dtype, reduce_op, tagged))
        raise Unsupported(f"{title(offer, support)} does not support {lack}. {able}")


def _able(found: Sequence[Offer], can: Callable[[Support], bool]) -> str:
    titles = [title(offer, support) for offer in found for support in offer.support if can(support)]
    return f"Backends that do: {', '.join(titles)}." if titles else "No installed backend does."
