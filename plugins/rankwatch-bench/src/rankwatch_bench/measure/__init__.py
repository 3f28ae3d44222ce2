"""`rankwatch bench`: the time of each collective, by size."""
