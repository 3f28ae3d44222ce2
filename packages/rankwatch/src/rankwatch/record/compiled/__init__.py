"""The compiled recorder: modules that are built on the user's machine, and that a job never waits for."""

from rankwatch.record.compiled.cache import Recipe, load_or_request
from rankwatch.record.compiled.core import LEDGER, ledger

__all__ = ["LEDGER", "Recipe", "ledger", "load_or_request"]
