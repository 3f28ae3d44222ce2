"""From the ranks' bookmarks to the stage and microbatch of a fault. Pure functions, outside the ranks."""
