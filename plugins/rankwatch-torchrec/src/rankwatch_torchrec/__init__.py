"""Measured bandwidths for TorchRec's sharding planner."""

from rankwatch_torchrec.bandwidth import MeasuredBandwidth, load

__all__ = ["MeasuredBandwidth", "load"]
