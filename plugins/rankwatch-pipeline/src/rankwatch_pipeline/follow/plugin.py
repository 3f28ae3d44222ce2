"""The hooks in a rank. Any Python of a watched job may load this file, and few go on to import a pipeline."""

from __future__ import annotations

import importlib

from rankwatch import Adapter, hookimpl
from rankwatch.record import Patches, Recorder


class Hooks:
    """The plugin that follows one framework's pipelines."""

    RANKWATCH_API = 1

    def __init__(self, framework: str, module: str) -> None:
        self._adapter = Adapter(f"{framework}-pipeline", module)
        self._follower = f"{__package__}.in_{framework}"
        self._patches = Patches()

    @hookimpl
    def rankwatch_adapter(self) -> Adapter:
        """Declare the adapter."""
        return self._adapter

    @hookimpl
    def rankwatch_instrument(self, framework: str, recorder: Recorder) -> None:
        """Start recording."""
        if framework == self._adapter.framework:
            from rankwatch_pipeline.follow.progress import Progress

            importlib.import_module(self._follower).install(Progress(recorder, self._patches))

    @hookimpl
    def rankwatch_uninstrument(self, framework: str) -> None:
        """Take back all that `rankwatch_instrument` has done."""
        if framework == self._adapter.framework:
            self._patches.undo()


torch = Hooks("torch", "torch.distributed.pipelining.schedules")
paddle = Hooks("paddle", "paddle.distributed.fleet.meta_parallel.pipeline_parallel")
