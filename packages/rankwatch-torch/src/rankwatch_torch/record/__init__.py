"""Recording the calls of an unmodified job."""
