"""The compiled recorder: modules that are built on the user's machine, and that a job never waits for."""

from rankwatch.record.compiled.cache import Modules, Recipe
from rankwatch.record.compiled.core import CORE, FLAGS, FOLDER, HEADERS, task_writer

__all__ = ["CORE", "FLAGS", "FOLDER", "HEADERS", "Modules", "Recipe", "task_writer"]
