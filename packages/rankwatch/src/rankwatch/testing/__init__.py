"""The conformance kit for backend authors. It needs numpy and pytest: install the core's `testing` extra."""

from rankwatch.testing.conformance import Conformance
from rankwatch.testing.ranks import Finished, run_ranks

__all__ = ["Conformance", "Finished", "run_ranks"]
