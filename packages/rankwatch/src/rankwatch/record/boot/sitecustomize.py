"""Put first on a job's PYTHONPATH by `rankwatch run`. Any Python may run it, an old one too."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the user's own, first: it may be what makes rankwatch importable
    except ImportError as error:
        if getattr(error, "name", None) != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        _attach(os.path.dirname(here))


def _attach(package: str) -> None:
    try:
        import _rankwatch_startup
    except Exception:
        path = os.path.join(package, "missing_adapters.py")
        names = {}  # type: ignore[var-annotated]
        with open(path, "rb") as file:
            exec(compile(file.read(), path, "exec"), names)  # runpy would import a dozen modules
        names["watch"](os.environ.get("RANKWATCH_SPOOL", os.devnull), set())
    else:
        _rankwatch_startup.start()


_start()
