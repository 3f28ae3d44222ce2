"""The core's services to a plugin's command. Not for a watched rank: it imports all that a watcher does."""

from __future__ import annotations

import functools
from pathlib import Path

from rankwatch.backend import Offer
from rankwatch.comm import registry
from rankwatch.diagnose import engine
from rankwatch.journal.spool import warn
from rankwatch.plugins import IN_RANKS, TOOLS, Plugins
from rankwatch.report.json import render as render_json
from rankwatch.report.terminal import render
from rankwatch.snapshot import Snapshot
from rankwatch.spawn import start_ranks, wait_for_ranks
from rankwatch.verdict import Verdict
from rankwatch.watch import reanalysis
from rankwatch.watch.storage.folder import UnreadableError

__all__ = ["UnreadableError", "examine", "judge", "offer", "render", "render_json", "start_ranks", "wait_for_ranks"]


def judge(snapshot: Snapshot) -> Verdict:
    """Ask every installed rule, and return the verdict that takes precedence.

    print(render(judge(Snapshot(size=2, ranks=states))))
    """
    return engine.judge(snapshot, _plugins(TOOLS))


def examine(path: Path) -> tuple[Verdict, Snapshot]:
    """What `rankwatch analyze` finds in a run folder, and what that rests on. It raises UnreadableError."""
    finding = reanalysis.examine(path, _plugins(TOOLS))
    return finding.verdict, finding.snapshot


def offer(backend: str | None) -> Offer:
    """The backend that `rankwatch.init` would choose, without importing its framework. It raises BackendNotFound."""
    return registry.choose(_plugins(IN_RANKS), backend)


@functools.cache
def _plugins(group: str) -> Plugins:
    return Plugins(group, warn).load()
