"""One module for each fault. Its `find` returns the facts of that fault in a snapshot, or None."""
