"""The Paddle adapter of rankwatch."""
