"""What runs inside a rank. It imports the standard library and rankwatch only."""
