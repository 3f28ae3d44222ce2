"""The backends' registry, under the name that the command line imports."""

from rankwatch.comm.registry import choose, offers, title

__all__ = ["choose", "offers", "title"]
