"""A verdict as text for a terminal, as JSON and as a web page."""
