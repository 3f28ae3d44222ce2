"""What runs outside the ranks: starting the job, judging its worlds over time, and the run folder.

`watcher` is the loop. A `Coordinator` keeps an `Attempt` for each world that a `SnapshotSource` shows it. `local/` is
the source on this node's journals, `cluster/` the one on all nodes' messages, and `storage/` writes the run folder.
"""
