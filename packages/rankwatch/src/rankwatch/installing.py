"""The commands that install rankwatch's distributions, and other people's adapters."""

from __future__ import annotations

import json
import shlex
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rankwatch import adapter
from rankwatch.frameworks import FOLDERS as FOLDERS

_CORE = "packages/rankwatch"


def install_hint(framework: str, python: str) -> str:
    """What to tell the user of a Python that imports a framework and has no adapter for it."""
    lacking = _other_distribution(framework) or f"rankwatch-{framework}"
    return f"{python} imports {framework} and lacks {lacking}. Install it with: {install_command(framework, python)}"


def install_command(name: str, python: str) -> str:
    """The command that installs rankwatch and one backend or adapter, from the places that this Python's came from."""
    if other := _other_distribution(name):
        sources = [_own_source(_CORE), _source_of(other)]
    else:
        sources = [_own_source(_CORE), _own_source(FOLDERS.get(name, f"{_CORE}-{name}"))]
    return shlex.join([python, "-m", "pip", "install", *sources])


def _other_distribution(framework: str) -> str:
    """That of a framework's adapter, unless it comes with rankwatch."""
    declared = None if framework in FOLDERS else adapter.registered.get(framework)
    return declared.distribution if declared else ""


def _origin(distribution: str) -> dict[str, Any]:
    try:
        return {**json.loads(metadata.distribution(distribution).read_text("direct_url.json") or "{}")}
    except metadata.PackageNotFoundError:
        return {}


def _own_source(folder: str) -> str:
    """Where pip gets a folder of rankwatch's repository. The names are not on PyPI."""
    origin = _origin("rankwatch")
    url = origin.get("url", "")
    path = Path(unquote(urlsplit(url).path))
    if "vcs_info" in origin:
        return f"git+{url}@{origin['vcs_info']['commit_id']}#subdirectory={folder}"
    if "dir_info" in origin:
        return str(path.parent.parent / folder)
    if url.startswith("file:"):
        return str(path.with_name(path.name.replace("rankwatch", Path(folder).name.replace("-", "_"), 1)))
    return f"CHECKOUT/{folder}"


def _source_of(distribution: str) -> str:
    origin = _origin(distribution)
    url, folder = origin.get("url", ""), origin.get("subdirectory")
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{url}@{vcs['commit_id']}" + (f"#subdirectory={folder}" if folder else "")
    return unquote(urlsplit(url).path) if url.startswith("file:") else url or distribution
