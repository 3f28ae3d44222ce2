"""The switch from an adapter's Python wrappers to compiled ones that are built while the job runs."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from types import CodeType, ModuleType

from rankwatch.record.compiled import Recipe
from rankwatch.record.patches import Patches
from rankwatch.record.recorder import Recorder
from rankwatch.record.threads import current_frames


class KernelSwitch:
    """Installs an adapter's compiled module, at once or else when it has been built and no call is under way.

    `patches` holds the Python wrappers, which the switch undoes. `can_switch` gets each thread's functions, innermost
    first, the idents of the other threads, and the arguments of `is_replaced`.
    """

    def __init__(
        self,
        recorder: Recorder,
        patches: Patches,
        install: Callable[[ModuleType], object],
        can_switch: Callable[..., bool],
    ) -> None:
        self.patches = patches
        self._recorder = recorder
        self._install = install
        self._can_switch = can_switch
        self._built: ModuleType | None = None
        self._is_replaced = False
        self._lock = threading.RLock()
        self._shielded_switch = recorder.shield(self._switch)

    def load(self, recipe: Recipe | None) -> bool:
        """Install the module if it is built, and say so. Otherwise the adapter installs its Python wrappers."""
        # A plugin that observes tasks runs Python for each call anyway.
        module = self._recorder.load(recipe, self._offer) if recipe and not self._recorder.is_observed else None
        if module:
            self._install(module)
        return bool(module)

    def is_replaced(self, *where: object) -> bool:
        """Switch now, if possible, and say whether the compiled module serves. The wrappers ask at each call."""
        return bool(self._built and self._shielded_switch(*where))

    def _offer(self, module: ModuleType) -> None:
        self._built = module

    def _switch(self, *where: object) -> bool:
        with self._lock:
            if not self._is_replaced and self._built and self._recorder.journal.is_compiled_and_idle:
                stacks = _stacks()
                others = stacks.keys() - {threading.get_ident()}
                if self.patches.are_outermost and self._can_switch(stacks, others, *where):
                    self.patches.undo()
                    self._install(self._built)
                    self._is_replaced = True
        return self._is_replaced


def _stacks() -> dict[int, list[CodeType]]:
    """Frames, in place of their code, would keep the call's tensors in a reference cycle."""
    return {thread: [one.f_code for one, _ in traceback.walk_stack(top)] for thread, top in current_frames().items()}
