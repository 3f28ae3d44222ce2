"""A file per command. Every watcher imports these, so each imports the rest only when it runs."""
