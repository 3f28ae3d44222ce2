"""Putting the adapter's parts in place."""

from __future__ import annotations

import functools
import threading
import traceback
from contextlib import ExitStack
from types import CodeType, ModuleType

from rankwatch.record import After, Patches, Recorder, current_frames
from rankwatch_torch import private
from rankwatch_torch.record.compiled.bridge import CompiledKernels
from rankwatch_torch.record.compiled.recipe import recipe
from rankwatch_torch.record.graphs import Graphs
from rankwatch_torch.record.groups import Groups
from rankwatch_torch.record.intercept import Kernels
from rankwatch_torch.record.plans import Plans


class _CompilerProofPatches(Patches):
    def adopt(self, wrapper: object) -> None:
        private.hide_from_compiler(wrapper)


def install(recorder: Recorder, undo: ExitStack) -> None:
    """torch may still be importing. Then all but the groups wait for the first world, which a launcher never joins."""
    patches = _CompilerProofPatches()
    undo.callback(patches.undo)

    @functools.cache
    def install_the_rest() -> None:
        calls, found = Calls(recorder, groups, patches, undo), recipe()
        # A plugin that observes tasks runs Python for each call anyway.
        calls.install(recorder.load(found, calls.offer) if found and not recorder.is_observed else None)

    groups = Groups(recorder)
    groups.install(patches)
    undo.callback(recorder.groups.before_join(install_the_rest))
    if private.is_imported():  # the job may hold init_process_group by a name of its own, or have called it
        install_the_rest()
        recorder.shield(groups.adopt)()


def _stacks() -> dict[int, list[CodeType]]:
    """Each thread's functions, innermost first. Frames would keep the call's tensors in a reference cycle."""
    return {thread: [one.f_code for one, _ in traceback.walk_stack(top)] for thread, top in current_frames().items()}


class Calls:
    """Installs the recording of calls, and switches from the Python kernels to compiled ones that are built later."""

    def __init__(self, recorder: Recorder, groups: Groups, patches: Patches, undo: ExitStack) -> None:
        self._recorder = recorder
        self._patches = patches
        self._undo = undo
        self._estimating: set[int] = set()
        self._graphs = Graphs(recorder)
        self._parts = (recorder, Plans(recorder, groups), self._graphs, self._estimating)
        self._python_patches = _CompilerProofPatches()
        self._offered: ModuleType | None = None
        self._is_replaced = False
        self._switching = threading.RLock()

    def install(self, compiled: ModuleType | None) -> None:
        self._graphs.install(self._patches)
        for backend in private.backends_with(private.START_ESTIMATE, private.END_ESTIMATE):
            self._patches.wrap(backend, private.START_ESTIMATE, self._recorder.around(self._start_estimate))
            self._patches.wrap(backend, private.END_ESTIMATE, self._recorder.around(self._end_estimate))
        if compiled:
            CompiledKernels(compiled, *self._parts).install(self._patches, self._undo)
        else:
            self._undo.callback(self._python_patches.undo)
            self._kernels = Kernels(*self._parts)
            switch = self._recorder.shield(self._switch)
            self._kernels.install(
                self._python_patches, self._undo, lambda *where: bool(self._offered and switch(*where))
            )

    def offer(self, compiled: ModuleType) -> None:
        self._offered = compiled

    def _switch(self, backward_has_ended: bool = False) -> bool:
        """The Python kernels stay registered below the new ones, as one of them is running."""
        with self._switching:
            if not self._is_replaced and self._offered and self._can_switch(backward_has_ended):
                self._python_patches.undo()
                CompiledKernels(self._offered, *self._parts).install(self._patches, self._undo)
                self._is_replaced = True
        return self._is_replaced

    def _can_switch(self, backward_has_ended: bool) -> bool:
        """Neither the wrappers nor the dispatcher's table must change under another thread, such as autograd's."""
        if not self._recorder.journal.is_compiled_and_idle:
            return False
        backward, stacks = private.backward_code(), _stacks()
        running = {thread for thread, codes in stacks.items() if codes[0] is not backward} - {threading.get_ident()}
        if not (self._kernels.can_be_replaced(running) and self._python_patches.are_outermost):
            return False
        passes = sum(code is backward for codes in stacks.values() for code in codes)
        return passes == 1 if backward_has_ended else passes == 0 and private.backward_pass() is None

    def _start_estimate(self, _backend: object) -> After:
        """Inductor asks NCCL how long calls would take. They have real tensors, and are never sent."""
        return lambda _result, error: None if error else self._estimating.add(threading.get_ident())

    def _end_estimate(self, _backend: object) -> None:
        self._estimating.discard(threading.get_ident())
