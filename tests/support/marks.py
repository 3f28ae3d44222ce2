"""The part of a job's file that is one scenario's own, and the lines in it that are marked `# !`."""

import ast
import hashlib
from pathlib import Path

MARK = "# !"


class ScenarioSource:
    """The functions of a file that a command's words name, and the functions and classes that those use.

    A scenario that runs before any function does is an `if` that tests for its name. A file in which the words name
    nothing is one scenario.
    """

    def __init__(self, file, words):
        text = Path(file).read_text()
        tree, words = ast.parse(text), set(map(str, words))
        self._lines = text.splitlines()
        defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        self._named = (
            [node for name, node in defined.items() if name in words]
            or [node for node in ast.walk(tree) if isinstance(node, ast.If) and words & _constants(node.test)][-1:]
            or tree.body
        )
        self._used = list(self._named)
        for node in self._used:
            names = dict.fromkeys(part.id for part in ast.walk(node) if isinstance(part, ast.Name))
            self._used += [defined[name] for name in names if name in defined and defined[name] not in self._used]

    def marked_lines(self):
        """The marks in the named functions, or where those have none, in what they use."""
        return self._marks(self._named) or self._marks(self._used)

    def digest(self):
        """Changes when the scenario's own text does, and not when it moves."""
        text = "\n".join(self._lines[number - 1] for number in self._numbers(self._used))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _marks(self, nodes):
        return [number for number in self._numbers(nodes) if self._lines[number - 1].endswith(MARK)]

    def _numbers(self, nodes):
        return [number for node in nodes for number in range(node.lineno, node.end_lineno + 1)]


def _constants(node):
    return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
