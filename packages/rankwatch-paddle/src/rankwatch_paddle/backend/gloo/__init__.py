"""CPU tensors on Paddle's gloo, which lacks some ops and gets some dtypes wrong."""
