"""The verdict in about fifteen lines."""

from __future__ import annotations

import textwrap

from rankwatch.hookspecs import Report, hookimpl
from rankwatch.stack import Frame
from rankwatch.text import align_columns, grid, printable, ranks, shorten, spell_labels
from rankwatch.verdict import CallRow, Explanation, Straggler, Verdict

RANKWATCH_API = 1

_MOST_ROWS = 5
_MOST_PROCESSES = 2
_WIDEST_SOURCE = 160
_WIDEST_PROSE = 116


def render(verdict: Verdict, folder: str = "") -> str:
    """The verdict as text for a terminal. Control characters that came from the job are escaped."""
    lines = [f"rankwatch: {verdict.summary}"]
    notes = [f"Note: {note}" for note in verdict.notes]
    if verdict.is_fault:
        details = [
            line
            for detail in verdict.details
            for line in (*_wrap(detail.title), *(shorten(line, _WIDEST_SOURCE) for line in detail.lines))
        ]
        closing = [*_wrap(verdict.advice), *notes, _footer(verdict, folder)]
        for block in (_calls(verdict), details, *map(_explanation, verdict.explanations), closing):
            lines += ["", *(f"  {line}" for line in block if line)] if any(block) else []
    else:
        slow = [f"Straggler: {describe(straggler)}" for straggler in verdict.stragglers[:_MOST_ROWS]]
        slow += [f"and {len(verdict.stragglers) - _MOST_ROWS} more"] if verdict.stragglers[_MOST_ROWS:] else []
        lines += (f"  {line}" for line in (*slow, *notes))
    return "".join(printable(line).rstrip() + "\n" for line in lines)


def describe(straggler: Straggler) -> str:
    """A straggler in one sentence."""
    site = straggler.site
    where = f" at {Frame(site.file, site.line, site.function)}" if site else ""
    return (
        f"rank {straggler.rank} ({straggler.host}) came late to {straggler.late:,} of {straggler.calls:,} calls{where};"
        f" the others wait {straggler.seconds * 1000:,.1f} ms each time, {straggler.share:.0%} of the job's time"
    )


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(printable(text), _WIDEST_PROSE, break_long_words=False, break_on_hyphens=False)


def _explanation(one: Explanation) -> list[str]:
    table = grid([[*map(printable, row)] for row in one.table], one.marked, one.blamed)
    return [*(part for line in one.lines for part in _wrap(line)), *(f"  {line}" for line in table)]


def _calls(verdict: Verdict) -> list[str]:
    rows = list(verdict.calls)
    if len(rows) > _MOST_ROWS:  # keep the culprits' in sight
        kept = sorted(rows, key=lambda row: not set(row.ranks) & set(verdict.culprits))[:_MOST_ROWS]
        rows = [row for row in rows if row in kept]
    cells = [
        (ranks(row.ranks), row.call, row.where + spell_labels(row.labels), _processes(verdict, row)) for row in rows
    ]
    table = [f"  {line}" for line in align_columns(cells)]
    hidden = len(verdict.calls) - len(rows)
    shown = tuple(rank for row in rows for rank in row.ranks)
    rest = [p for p in verdict.processes if p.rank not in shown][:_MOST_PROCESSES]
    return [
        verdict.heading,
        *table,
        f"  and {hidden} more" if hidden else "",
        *(f"  rank {process.rank}  ({process.host}, pid {process.pid})" for process in rest),
    ]


def _processes(verdict: Verdict, row: CallRow) -> str:
    own = [f"{process.host}, pid {process.pid}" for process in verdict.processes if process.rank in row.ranks]
    return f"({'; '.join(own[:_MOST_PROCESSES])}{'; ...' if len(own) > _MOST_PROCESSES else ''})" if own else ""


def _footer(verdict: Verdict, folder: str) -> str:
    seen, expected = verdict.coverage.seen, verdict.coverage.expected
    parts = [f"Cause: {verdict.cause}, {'proven' if verdict.proven else 'not proven'}."]
    parts += [f"{seen} of {expected} ranks seen."] if seen < expected else []
    parts += [f"Details: {folder}"] if folder else []
    return " ".join(parts)


@hookimpl
def rankwatch_report(verdict: Verdict) -> Report:
    """Offer report.txt."""
    return Report("report.txt", render(verdict))
