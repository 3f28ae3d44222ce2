"""A verdict as text for a terminal, and as JSON."""
