"""The process that `rankwatch.attach` starts."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from rankwatch.cli import console
from rankwatch.cli.run import new_folder, say, voice
from rankwatch.plugins import TOOLS, Plugins
from rankwatch.watch.attached import follow
from rankwatch.watch.watcher import Options


def main() -> None:
    spool, pointer, folder, *options = json.loads(sys.argv[1])
    path = Path(folder) if folder else new_folder()
    _, verdict, is_relayed, page = follow(
        Path(spool), pointer, Options(path, *options), Plugins(TOOLS, console.warn).load(), voice()
    )
    # It may outlive the command by a moment, so it speaks only of a fault.
    if verdict and verdict.is_fault and verdict.coverage.seen:
        say(verdict, page, is_relayed=is_relayed)
