"""The source files that a dump's frames name, where this machine has them and they fit the frames."""

from __future__ import annotations

import ast
import math
import warnings
from collections.abc import Iterable

from rankwatch.stack import Frame
from rankwatch.watch.storage.source_files import Sources


class MatchingSources(Sources):
    """The files whose text fits the frames. Their times do not count: a later checkout has new ones."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        super().__init__(math.inf)
        self._frames = set(frames)

    def _read(self, file: str) -> str | None:
        text = super()._read(file) if file.endswith(".py") else None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                nodes = list(ast.walk(ast.parse(text or "")))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        code = {line for node in nodes if isinstance(node, ast.expr) for line in (node.lineno, node.end_lineno)}
        bodies = [node for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))]

        def fits(frame: Frame) -> bool:
            around = (node.name for node in bodies if node.lineno <= frame.line <= (node.end_lineno or 0))
            return frame.line in code and (frame.function.startswith("<") or frame.function in around)

        return text if all(fits(frame) for frame in self._frames if frame.file == file) else None
