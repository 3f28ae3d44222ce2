"""A file per command. They parse and print, and decide nothing."""
