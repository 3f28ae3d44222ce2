"""The compiled twin of `intercept.py`, `works.py` and `ddp.py`, with its recipe."""
