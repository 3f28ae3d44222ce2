"""The collectives API on torch. Importing this package or its `support` imports no torch."""
