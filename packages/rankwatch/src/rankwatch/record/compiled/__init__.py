"""The compiled recorder: modules that are built on the user's machine, and that a job never waits for."""

from rankwatch.record.compiled.cache import Modules, Recipe
from rankwatch.record.compiled.core import CORE, task_writer, with_task_writer

__all__ = ["CORE", "Modules", "Recipe", "task_writer", "with_task_writer"]
