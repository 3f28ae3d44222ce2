"""Python's side of kernels.cpp: the answers that it repeats, and the calls that it hands over."""

from __future__ import annotations

import os
import threading
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch

from rankwatch import State
from rankwatch.plugins import raised_by_signal_handler
from rankwatch.record import Patches, Recorder
from rankwatch_torch import calls, private
from rankwatch_torch.backward import Backward
from rankwatch_torch.kernels import Kernels
from rankwatch_torch.private import c10d
from rankwatch_torch.works import Flight, Works


class Compiled:
    def __init__(self, module: Any, recorder: Recorder, kernels: Kernels, works: Works, backward: Backward) -> None:
        self._module = module
        self._recorder = recorder
        self._kernels = kernels
        self._works = works
        self._backward = backward
        self._new_lock()

    def install(self, patches: Patches, undo: ExitStack) -> None:
        """After `Works.install`, whose wrapper of `wait` takes the waits that are not plain."""
        recorder, python_wait = self._recorder, c10d.Work.wait
        answers: dict[str, Any] = {
            "plan": self._plan,
            "begin": self._kernels.begin,
            "is_real": _is_real,
            "collect": self._collect,
            "entered_backward": self._backward.entered,
            "fail": recorder.fail,
        }
        shielded = {name: recorder.shield(answer) for name, answer in answers.items()}
        seam = SimpleNamespace(conclude=recorder.conclude, broke=self._broke, **shielded)
        private.hide_from_compiler(Compiled._broke)
        private.hide_from_compiler(seam.plan)  # and so every shield, as they share their code
        detours = (recorder.claims, *self._kernels.detours)
        wait = self._module.install(
            seam, calls.SPELLINGS, detours, python_wait.__wrapped__, python_wait, State.FINISHED
        )
        undo.callback(self._module.uninstall)
        patches.replace(c10d.Work, "wait", wait)
        self._works.collect = self._collect
        os.register_at_fork(after_in_child=self._new_lock)
        recorder.on_change.append(self._forget)
        self._forget()

    def _new_lock(self) -> None:
        self._collecting = threading.RLock()

    def _forget(self) -> None:
        self._module.forget(self._recorder.ledger, threading.main_thread().ident, self._recorder.enabled)
        if not self._recorder.enabled:
            self._module.take_young()  # or their tensors would live for ever

    def _broke(self, error: BaseException) -> bool:
        """Stop recording, and say whether the error is the job's. No other kind gets past a shield."""
        recorder, trace = self._recorder, error.__traceback__
        passed_a_shield = trace is not None and trace.tb_frame.f_code is recorder.conclude.__code__
        theirs = passed_a_shield or not isinstance(error, Exception) or raised_by_signal_handler(error)
        if recorder.enabled:
            recorder.give_up(None if theirs else error)
        return theirs

    def _plan(self, spelling: calls.Spelling, group: Any, *facts: Any) -> tuple[object, object, bool]:
        """The plan; the form with which C++ may begin the call itself; and whether all this lasts."""
        recorder, plan = self._recorder, self._kernels.plan(spelling, group, calls.Facts(*facts))
        handle = plan.handle
        if handle is None or not recorder.is_open(handle):
            return plan, None, False
        is_plain = plan.is_on_host and not plan.is_timed and not recorder.is_observed
        return plan, recorder.form(handle, plan.backend, plan.call, plan.numbered) if is_plain else None, True

    def _collect(self) -> None:
        """Under a lock, so that a thread that misses its call in C++ finds it here."""
        with self._collecting:
            for record, work, outputs, thread, backward_pass in self._module.take_young():
                flight = Flight([record])
                self._works.launched(flight, work, outputs, thread)
                self._backward.launched(flight, backward_pass)


def _is_real(tensor: torch.Tensor) -> bool:
    with private.plain_tensors():
        return not private.is_fake(tensor)
