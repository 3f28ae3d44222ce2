"""Putting the adapter's parts in place."""

from __future__ import annotations

import functools
from contextlib import ExitStack

from rankwatch.record import Patches, Recorder
from rankwatch_torch import private
from rankwatch_torch.backward import Backward
from rankwatch_torch.compiled import Compiled
from rankwatch_torch.graphs import Graphs
from rankwatch_torch.groups import Groups
from rankwatch_torch.kernels import Kernels
from rankwatch_torch.recipe import recipe
from rankwatch_torch.works import Works


class _CompilerProofPatches(Patches):
    def adopt(self, wrapper: object) -> None:
        private.hide_from_compiler(wrapper)


def install(recorder: Recorder, undo: ExitStack) -> None:
    """torch may still be importing. Then all but the groups wait for the first world, which a launcher never joins."""
    patches = _CompilerProofPatches()
    undo.callback(patches.undo)

    @functools.cache
    def install_the_rest() -> None:
        found = recipe()
        install_calls(recorder, groups, patches, undo, recorder.load(found) if found else None)

    groups = Groups(recorder)
    groups.install(patches)
    recorder.before_join.append(install_the_rest)
    undo.callback(recorder.before_join.remove, install_the_rest)
    if private.is_imported():  # the job may hold init_process_group by a name of its own, or have called it
        install_the_rest()
        recorder.shield(groups.adopt)()


def install_calls(recorder: Recorder, groups: Groups, patches: Patches, undo: ExitStack, compiled: object) -> None:
    works = Works(recorder)
    works.install(patches)
    graphs, backward = Graphs(recorder, works), Backward(recorder, works)
    graphs.install(patches)
    kernels = Kernels(recorder, groups, works, graphs, backward)
    kernels.install(patches, undo)
    if compiled:
        Compiled(compiled, recorder, kernels, works, backward).install(patches, undo)
    else:
        kernels.install_python_kernels(undo)
