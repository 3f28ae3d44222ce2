"""The hook. Every command loads this module, so the page and jinja2 are imported only when they are needed."""

from __future__ import annotations

from rankwatch.hookspecs import Report, hookimpl
from rankwatch.snapshot import Snapshot
from rankwatch.verdict import Verdict

RANKWATCH_API = 1


@hookimpl
def rankwatch_report(verdict: Verdict, snapshot: Snapshot) -> Report:
    """Offer report.html."""
    from rankwatch.report.html import page

    return Report("report.html", page.render(verdict, snapshot))
