"""The recorder's side of an adapter's compiled module, which writes to the journal without Python."""

from __future__ import annotations

import contextlib
import inspect
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from rankwatch.journal.layout import EncodedCall
from rankwatch.record.compiled import cache
from rankwatch.record.device import FOREIGN_STREAM
from rankwatch.record.patches import Patches
from rankwatch.record.recorder import Recorder
from rankwatch.record.tracking.graphs import Graphs, shared
from rankwatch.record.tracking.groups import CONNECT
from rankwatch.record.tracking.plans import CallPlan
from rankwatch.task import Call


class NativeModule:
    """Connects a compiled module to the recorder. The module decides nothing: it asks Python once, and repeats that.

    The module has these functions:

    install(answers, claims, muted, foreign_stream)   `answers` has the functions that it may call
    forget(writer, main_thread, is_enabled)           the answers so far are out of date
    wrap(kind, original, name, docstring)             a compiled wrapper for one of the framework's methods
    tidy()                                            called at each of the monitor's ticks
    """

    def __init__(self, module: Any, recorder: Recorder, graphs: Graphs) -> None:
        self._module = module
        self._recorder = recorder
        self._graphs = graphs

    def install(
        self, answers: dict[str, Callable[..., Any]], muted: set[int], prepare: Callable[[Any], object]
    ) -> None:
        """Hand the module the adapter's answers and the recorder's own, shielded.

        `muted` holds the threads whose calls send nothing. `prepare` gets each function that the module will call.
        """
        recorder = self._recorder
        own: dict[str, Callable[..., Any]] = {
            "capture": self._graphs.capture,
            "replayed": self._replayed,
            "fail": recorder.fail,
            "is_comm_error": recorder.hooks.is_comm_error,
        }

        def broke(error: BaseException) -> bool:
            return recorder.guard.handle(error)

        functions = {"broke": broke, **{name: recorder.shield(answer) for name, answer in (own | answers).items()}}
        for function in functions.values():
            prepare(function)
        self._module.install(SimpleNamespace(**functions), recorder.claims, muted, FOREIGN_STREAM)
        self._forget()
        recorder.journal.on_change(self._forget)
        recorder.monitor.each_tick(self._module.tidy)

    def wrap(self, patches: Patches, owner: type, name: str, kind: str) -> None:
        """Replace a method by the module's wrapper of that kind."""
        original = getattr(owner, name)
        wrapper = self._module.wrap(kind, original, name, _docstring(name, original))
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        patches.replace(owner, name, staticmethod(wrapper.__func__) if is_static else wrapper)

    def encode(self, plan: CallPlan | None) -> tuple[CallPlan | None, EncodedCall | None, EncodedCall | None]:
        """The plan, its encoded call, and the call that creates the group's communicator if this one does so."""
        if plan is None:
            return None, None, None
        if plan.is_on_nccl:
            self._recorder.journal.follow_device()
        encoded = self._encode(plan, plan.shared)
        if not plan.take_first_use():
            return plan, encoded, None
        return plan, encoded, self._encode(CallPlan(plan.group, CONNECT, Call("connect"), numbered=True), True)

    def _encode(self, plan: CallPlan, is_shared: bool | None) -> EncodedCall:
        group = plan.handle.number if plan.handle else 0
        return self._recorder.journal.encode(group, plan.backend, plan.call, plan.numbered, is_shared)

    def _replayed(self, graph: Any) -> list[tuple[CallPlan, EncodedCall]]:
        calls = self._graphs.calls_of(graph)
        is_shared = shared(calls)
        return [(plan, self._encode(plan, is_shared)) for plan in calls]

    def _forget(self) -> None:
        recorder = self._recorder
        self._module.forget(recorder.journal.writer, threading.main_thread().ident, recorder.guard.enabled)


@contextlib.contextmanager
def trial_recorder() -> Iterator[Recorder]:
    """A recorder with the compiled writer and no watcher, for a `Recipe.check`. It raises if recording has stopped."""
    os.environ[cache.CHOICE] = "compiled"
    with tempfile.TemporaryDirectory() as folder:
        recorder = Recorder(folder)
        try:
            yield recorder
        finally:
            recorder.monitor.stop()
        if not recorder.guard.enabled:
            raise RuntimeError("recording stopped during the trial")


def _docstring(name: str, original: Any) -> str:
    """`inspect` reads a built-in function's signature from its docstring."""
    if not inspect.isfunction(original):
        return original.__doc__ or ""
    parameters = [one.replace(annotation=one.empty) for one in inspect.signature(original).parameters.values()]
    return f"{name}{inspect.Signature(parameters)}\n--\n\n{original.__doc__ or ''}"
