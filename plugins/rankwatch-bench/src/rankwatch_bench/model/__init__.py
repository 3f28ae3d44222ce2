"""The time of a collective, by size, ranks and ranks per host."""

from rankwatch_bench.model.curve import Curve
from rankwatch_bench.model.fitted import Fitted
from rankwatch_bench.model.loading import load
from rankwatch_bench.model.protocol import Model, NotMeasured, Prediction

__all__ = ["Curve", "Fitted", "Model", "NotMeasured", "Prediction", "load"]
