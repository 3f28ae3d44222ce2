"""The table of `rankwatch top`."""

from __future__ import annotations

from collections.abc import Sequence

from rankwatch.overview import Overview, RankRow
from rankwatch.text import align_columns, numbers, printable, shorten

_HEADINGS = ("RANK", "HOST", "STATUS", "WAITED", "IDLE", "LAST CALL", "WHERE")


def render(view: Overview, height: int, width: int | None = None) -> str:
    """A rank to a row where they fit. Otherwise ranks that agree share one, and the odd ones come first."""
    state = "; the run has ended" if view.has_ended else ""
    top = [f"{len(view.lines):,} of {view.size:,} ranks, {view.watchers:,} watcher{'s' * (view.watchers != 1)}{state}"]
    top += [*filter(None, [view.verdict]), *(f"Note: {note}" for note in view.notes), ""]
    room = max(2, height - len(top) - 1)
    groups: list[list[RankRow]] = [[line] for line in view.lines]
    if len(groups) > room:
        alike: dict[object, list[RankRow]] = {}
        for line in view.lines:
            alike.setdefault((line.status, line.kind, line.site), []).append(line)
        groups = sorted(alike.values(), key=len)
    shown = groups if len(groups) <= room else groups[: room - 1]
    rows = [_HEADINGS, *(tuple(map(printable, _row(group))) for group in shown)]
    table = align_columns(rows)
    if hidden := sum(map(len, groups[len(shown) :])):
        table.append(f"and {hidden:,} more ranks")
    return "".join(printable(line)[:width] + "\n" for line in (*top, *table))


def _row(lines: Sequence[RankRow]) -> tuple[str, ...]:
    first, hosts = lines[0], {line.host for line in lines}
    who = shorten(numbers(line.rank for line in lines), 24) + (f" ({len(lines):,})" if len(lines) > 1 else "")
    waits = [line.waited for line in lines if line.waited is not None]
    return (
        who,
        first.host if len(hosts) == 1 else f"{len(hosts):,} hosts",
        first.status,
        f"{max(waits):,.1f} s" if waits else "",
        f"{min(line.idle for line in lines):,.1f} s",
        first.call if all(line.call == first.call for line in lines) else first.kind,
        first.where,
    )
