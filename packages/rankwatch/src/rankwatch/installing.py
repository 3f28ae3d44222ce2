"""The command that installs one of rankwatch's distributions."""

from __future__ import annotations

import json
import shlex
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

FOLDERS = {"torch": "packages/rankwatch-torch", "paddle": "packages/rankwatch-paddle", "mpi": "plugins/rankwatch-mpi"}
_CORE = "packages/rankwatch"


def install_command(name: str, python: str) -> str:
    """The names are not on PyPI, so the command names the place that this rankwatch came from."""
    origin = json.loads(metadata.distribution("rankwatch").read_text("direct_url.json") or "{}")
    url, folders = origin.get("url", ""), (_CORE, FOLDERS.get(name, f"{_CORE}-{name}"))
    path = Path(unquote(urlsplit(url).path))
    if "vcs_info" in origin:
        sources = [f"git+{url}@{origin['vcs_info']['commit_id']}#subdirectory={folder}" for folder in folders]
    elif "dir_info" in origin:
        sources = [str(path.parent.parent / folder) for folder in folders]
    elif url.startswith("file:"):
        sources = [str(path), str(path.with_name(path.name.replace("rankwatch", f"rankwatch_{name}", 1)))]
    else:
        sources = [f"CHECKOUT/{folder}" for folder in folders]
    return shlex.join([python, "-m", "pip", "install", *sources])
