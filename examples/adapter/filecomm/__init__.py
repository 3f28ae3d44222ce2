"""A small framework that knows nothing of rankwatch. Its ranks exchange numbers through files."""

from filecomm.world import World, middleware

__version__ = "1.2"
__all__ = ["World", "middleware"]
