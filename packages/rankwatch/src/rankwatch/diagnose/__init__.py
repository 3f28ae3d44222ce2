"""Pure functions from a snapshot to a verdict. Each rule is a plugin."""
