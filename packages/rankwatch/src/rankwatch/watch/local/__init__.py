"""The snapshot source on this node's journals and processes."""
