"""The collectives API on Paddle. Importing this package or its `support` imports no Paddle."""
