"""The plugin. Any Python of a watched job may load it, so numpy is imported only when the backend is."""

from rankwatch import hookimpl
from rankwatch.backend import Backend, Offer, Support

RANKWATCH_API = 1

DTYPES = ("int64", "float32", "float64")
SUPPORT = Support("cpu", "folder", ("all_reduce", "broadcast", "barrier"), DTYPES, {"sum": DTYPES, "max": DTYPES})


def load() -> Backend:
    from folder_backend import FolderBackend

    return FolderBackend()


@hookimpl
def rankwatch_backend() -> Offer:
    return Offer("folder", load, [SUPPORT], requirement="numpy")
