"""The collectives API: lazy groups with timeouts, on any backend. It runs in the ranks."""
