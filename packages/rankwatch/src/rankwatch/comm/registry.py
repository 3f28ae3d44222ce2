"""The installed backends: choosing and loading one, and saying which would do what another cannot."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Sequence

from rankwatch import installing
from rankwatch.backend import REDUCE_OPS, Backend, Offer, Request, Support
from rankwatch.errors import BackendNotFound, GroupClosed, InvalidArgument, LaunchError, Unsupported
from rankwatch.frameworks import DEFAULT_BACKEND, FOLDERS
from rankwatch.interrupts import raised_by_signal_handler
from rankwatch.plugins import Plugins


class LoadedBackend:
    """A backend that this process has loaded: its offer, the process's place in its world, and what it supports."""

    def __init__(self, offer: Offer, plugins: Plugins) -> None:
        self.offer = offer
        self.plugins = plugins
        self.backend = _load(offer)
        self.place = place = self.backend.place()
        if not 0 <= place.rank < place.size:
            raise LaunchError(f"this process was launched as rank {place.rank} of a world of {place.size}")
        self.supported: set[tuple[str, str, str, str, bool]] = set()
        """The arguments that `check_support` has let through."""

    def check_support(self, device: str, op: str, dtype: str, reduce_op: str, tagged: bool) -> None:
        """Raise unless the backend supports the call."""
        kind = (device, op, dtype, reduce_op, tagged)
        if kind not in self.supported:
            _check(self.plugins, self.offer, *kind)
            self.supported.add(kind)

    def check_alive(self) -> None:
        """Raise if the job has ended the framework's world."""
        if not self.backend.is_alive():
            raise GroupClosed(f"{self.offer.name}'s world has been destroyed. Call rankwatch.init again.")

    def transport(self, request: Request) -> str:
        """What a call runs on. Calls pair only with calls on the same transport, and connecting belongs to none."""
        supports = () if request.op == "connect" else self.offer.support
        return next((support.transport for support in supports if request.device in ("", support.device)), "")


def offers(plugins: Plugins) -> list[Offer]:
    """Every installed backend, by name."""
    return sorted(plugins.call("rankwatch_backend", expect=Offer), key=lambda offer: offer.name)


def choose(plugins: Plugins, name: str | None) -> Offer:
    """The backend of that name, or with None the only one. It raises BackendNotFound, with what to install."""
    found = offers(plugins)
    chosen = [offer for offer in found if name in (None, offer.name)]
    if chosen and (name is not None or len(chosen) == 1):
        return chosen[0]
    installed = f"Installed backends: {', '.join(offer.name for offer in found) or 'none'}."
    broken = [f"Plugin {info.name} is switched off; it {info.error}." for info in plugins.found.values() if info.error]
    if chosen:
        raise BackendNotFound(f"more than one backend is installed, so pass backend=NAME. {installed}")
    if name in FOLDERS or name is None:
        what = f"the backend {name} is not installed" if name else "no backend is installed"
        wanted = name or DEFAULT_BACKEND
        hint = f"Install {wanted} with: {installing.install_command(wanted, sys.executable)}"
    else:
        what, hint = f"no backend is called {name!r}", f"rankwatch comes with: {', '.join(FOLDERS)}."
    raise BackendNotFound(" ".join([f"{what}.", installed, *broken, hint]))


def _load(offer: Offer) -> Backend:
    try:
        return offer.load()
    except ImportError as error:
        if raised_by_signal_handler(error):
            raise
        command = shlex.join([sys.executable, "-m", "pip", "install", *shlex.split(offer.requirement)])
        hint = f". Install it with: {command}" if offer.requirement else ""
        raise BackendNotFound(f"the backend {offer.name} cannot import what it needs ({error}){hint}") from error


def title(offer: Offer, support: Support) -> str:
    """The name of a backend with that of its transport, unless the two are the same."""
    return offer.name if support.transport == offer.name else f"{offer.name}/{support.transport}"


def _check(plugins: Plugins, offer: Offer, device: str, op: str, dtype: str, reduce_op: str, tagged: bool) -> None:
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
