"""The run folder: writing it, reading it back, and what it may disclose."""
