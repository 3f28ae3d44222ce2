"""The time of a collective, by size, ranks and ranks per host."""

from rankwatch_bench.model.loading import load
from rankwatch_bench.model.protocol import Model, NotMeasured, Prediction

__all__ = ["Model", "NotMeasured", "Prediction", "load"]
