"""A benchmark of collectives, trace replay and a bandwidth model."""
