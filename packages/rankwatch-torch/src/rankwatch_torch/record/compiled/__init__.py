"""The compiled twin of `intercept.py`, `ddp.py` and the core's `tracking/`, with its recipe."""
